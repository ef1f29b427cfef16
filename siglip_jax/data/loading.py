"""Turn drawn records into the rows of a training batch. This is what the workers do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax.data.batches import Loaded, load, with_downloads_begun
from siglip_jax.data.config import DataConfig
from siglip_jax.data.crops import (
    Crop,
    load_as_formerly,
    load_training_pixels,
    mirrored,
    random_crops,
)
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.mixture import parts_of
from siglip_jax.data.order.draws import Draw
from siglip_jax.data.order.windows import stored_record
from siglip_jax.data.picture_cache import picture_caches
from siglip_jax.data.records import IndexedSource, Record, Source, content_id
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.workers.files import SharedFile

CACHED_CAPTIONS = 20_000


class Rows(NamedTuple):
    """As in a `TrainBatch`."""

    tokens: np.ndarray
    image_ids: np.ndarray
    text_ids: np.ndarray
    labels: np.ndarray
    valid: np.ndarray
    names: list[str]
    skipped: list[tuple[str, str]]


class Loader:
    def __init__(
        self,
        train: Source,
        config: DataConfig,
        spec: ImageSpec | None,
        tokenizer: Tokenizer,
        *,
        former_pixels: bool,
    ):
        """Without a `spec`, pictures are identified but not decoded."""
        self.config, self.spec, self.tokenizer = config, spec, tokenizer
        self.decode = load_as_formerly if former_pixels else load_training_pixels
        self.withheld = train.withheld
        parts = enumerate(parts_of(train)[0])
        self.indexed = {number: part for number, part in parts if isinstance(part, IndexedSource)}
        is_constant = config.crop == 1 or spec is None
        sizes = {number: part.size for number, part in self.indexed.items() if is_constant}
        self.caches = picture_caches(sizes, spec.size if spec else 0)
        self.captions: dict[tuple[str, bool], tuple[np.ndarray, int]] = {}

    def load(self, draw: Draw, pixels: SharedFile | None, first_row: int) -> Rows:
        """Writes the pictures to `pixels`, the whole batch's, and gives the rest."""
        records, (choices, flips, *crop_numbers) = self._records(draw), draw.uniform.T[:6]
        loads = self._pictures(draw, records, random_crops(self.config.crop, *crop_numbers))
        valid = [not (one.fault or one.image_id in self.withheld) for one in loads]
        if pixels and self.spec:
            blank = np.zeros((self.spec.size, self.spec.size, 3), np.uint8)
            rows = [one.pixels if ok else blank for one, ok in zip(loads, valid, strict=True)]
            for row in np.flatnonzero(flips < 0.5).tolist() if self.config.flip else ():
                rows[row] = mirrored(rows[row])  # type: ignore[arg-type]
            pixels.write(first_row * blank.nbytes, rows)
        tokens, text_ids = self._tokenize(records, choices.tolist())
        return Rows(
            tokens,
            np.array([one.image_id for one in loads], np.uint64),
            text_ids,
            np.array([-1 if r.label is None else r.label for r in records]),
            np.array(valid),
            [record.name for record in records],
            [(r.name, one.fault) for r, one in zip(records, loads, strict=True) if one.fault],
        )

    def _records(self, draw: Draw) -> list[Record]:
        taken = {
            number: iter(part.take(draw.places[draw.parts == number, 0].tolist()))
            for number, part in self.indexed.items()
        }
        return [
            next(taken[part]) if part in taken else stored_record(draw.windows[where], *span)
            for part, (where, *span) in zip(draw.parts.tolist(), draw.places.tolist(), strict=True)
        ]

    def _pictures(self, draw: Draw, records: Sequence[Record], crops: np.ndarray) -> list[Loaded]:
        caches = [self.caches.get(part) for part in draw.parts.tolist()]
        indices = draw.places[:, 0].tolist()
        cached = (cache.get(i) if cache else None for cache, i in zip(caches, indices, strict=True))
        loads = {row: loaded for row, loaded in enumerate(cached) if loaded}
        rows = [row for row in range(len(records)) if row not in loads]
        for row, record in zip(rows, with_downloads_begun(records[r] for r in rows), strict=True):
            loads[row] = self._picture(record, Crop(*crops[row].tolist()))
            if (cache := caches[row]) and not loads[row].fault:
                cache.put(indices[row], loads[row])
        return [loads[row] for row in range(len(records))]

    def _picture(self, record: Record, crop: Crop) -> Loaded:
        spec = self.spec
        return load(record, (lambda encoded: self.decode(encoded, spec, crop)) if spec else None)

    def _tokenize(
        self, records: Sequence[Record], choices: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Class prompts are tokenised as zero-shot evaluation does it."""
        keys = [
            (r.texts[int(choice * len(r.texts))] if r.texts else "", r.label is not None)
            for r, choice in zip(records, choices, strict=True)
        ]
        if len(self.captions) > CACHED_CAPTIONS:
            self.captions = {}
        known = self.captions  # Another thread may replace them meanwhile.
        new = {key for key in keys if key not in known}
        for prompts in (False, True):
            if texts := [text for text, is_prompt in new if is_prompt == prompts]:
                for text, row in zip(texts, self.tokenizer(texts, prompts=prompts), strict=True):
                    known[text, prompts] = row, content_id(row.tobytes())
        tokens, text_ids = zip(*(known[key] for key in keys), strict=True)
        ids = [
            text_id if record.label is None else content_id(record.texts[0].encode())
            for record, text_id in zip(records, text_ids, strict=True)
        ]
        return np.array(tokens), np.array(ids, np.uint64)
