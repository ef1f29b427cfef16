"""Where a batch's records are. The trainer draws these numbers, and workers read the records."""

from typing import Any, NamedTuple

import numpy as np

from siglip_jax.workers.files import SharedFile

Position = dict[str, Any]  # how far a host has read, as a checkpoint stores it


class Draw(NamedTuple):
    parts: np.ndarray  # [n]: each record's part of the mixture
    # [n, 3]: its index in a part with random access; or its window, and its offset and length there
    places: np.ndarray
    windows: dict[int, SharedFile]
    uniform: np.ndarray  # [n, 8] in [0, 1): each row depends on the seed and its global position

    def rows(self, start: int, stop: int) -> "Draw":
        parts, places = self.parts[start:stop], self.places[start:stop]
        windows = {n: self.windows[n] for n in self.windows.keys() & places[:, 0].tolist()}
        return Draw(parts, places, windows, self.uniform[start:stop])
