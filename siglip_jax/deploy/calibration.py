"""The pictures and texts with which an int8 export is calibrated, and then checked."""

import numpy as np

from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.batches import batch_records
from siglip_jax.data.records import Source
from siglip_jax.data.skips import SkipLog
from siglip_jax.deploy.agreement import Samples
from siglip_jax.errors import require

RECORDS = 96
MIN_PICTURES, MIN_TEXTS = 8, 2


def split_samples(source: Source, spec: ModelSpec) -> tuple[Samples, Samples]:
    """A third to calibrate on, and the rest. No picture or text is in both, as a tower sees it."""
    skipped = SkipLog(keep=1)
    batch = next(batch_records(source.sample(RECORDS), spec.image, RECORDS, skipped), None)
    if batch is None:
        raise skipped.nothing_usable(source.name)
    captions = [record.texts[row % len(record.texts)] for row, record in enumerate(batch.records)]
    pixels = batch.pixels[_distinct_rows(batch.pixels)]
    texts = [captions[row] for row in _distinct_rows(spec.tokenizer(captions))]
    require(
        len(pixels) >= MIN_PICTURES and len(texts) >= MIN_TEXTS,
        f"calibration needs {MIN_PICTURES} different pictures and {MIN_TEXTS} different captions, "
        f"but a sample of {source.name} has {len(pixels)} and {len(texts)}",
    )
    held_out_texts = [text for row, text in enumerate(texts) if row % 3]
    held_out_pixels = np.delete(pixels, np.s_[::3], axis=0)
    return Samples(pixels[::3], texts[::3]), Samples(held_out_pixels, held_out_texts)


def _distinct_rows(rows: np.ndarray) -> list[int]:
    return list({row.tobytes(): index for index, row in enumerate(rows)}.values())
