"""How a source is read, and the `data:` section of a training config."""

import dataclasses
import io
import math
from typing import Literal

from siglip_jax.errors import UserError, require

LISTS = ("templates", "class_names")  # options for which one string means a list of one


@dataclasses.dataclass(frozen=True)
class SourceOptions:
    image_column: str | None = None  # columns are found by their usual names unless given
    text_column: str | None = None
    label_column: str | None = None
    negative_column: str | None = None  # hard-negative captions; read only if it is named
    image_root: str | None = None  # where relative paths start; by default the table's folder
    encoding: str = "utf-8"  # of tables and caption files
    templates: tuple[str, ...] = ("a photo of a {}.",)  # turn a class name into captions
    class_names: tuple[str, ...] | None = None  # in label order; replace the source's own
    tfds_dir: str | None = None  # by default $TFDS_DATA_DIR, or ~/tensorflow_datasets

    def __post_init__(self) -> None:
        for key in LISTS:
            if (value := getattr(self, key)) is not None:
                object.__setattr__(self, key, (value,) if isinstance(value, str) else tuple(value))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(f"unknown encoding {self.encoding!r}: try cp1252 or utf-16") from None
        if not self.templates or not all("{}" in template for template in self.templates):
            raise UserError("each template needs {} for the class name, as in 'a photo of a {}.'")
        if self.text_column and self.label_column:
            raise UserError("set text_column or label_column, not both")
        if self.negative_column in {self.image_column, self.text_column, self.label_column} - {
            None
        }:
            raise UserError("negative_column must name a column of its own")


@dataclasses.dataclass(frozen=True)
class DataConfig(SourceOptions):
    source: str = ""
    # Further sources and their weights. `source` weighs 1 unless it is listed too.
    mixture: dict[str, float] = dataclasses.field(default_factory=dict)
    eval_source: str | None = None
    # The fraction of pictures kept for evaluation, without an eval_source. "auto" is a source's own
    # validation or test split, or a tenth if it has none.
    holdout: float | Literal["auto"] = 0.0
    checked_records: int = 20_000  # of each source, searched for copies of evaluation pictures
    crop: float = 1.0  # the least fraction of the area that a random crop keeps; 1 is no crop
    flip: bool = False  # mirror half of the pictures
    stratify: bool = False  # draw every class equally often
    negatives_per_picture: int = 1  # drawn from the `negative_column` at each visit
    # Of tar, TFRecord and Parquet shards: the most records that are shuffled together, and the most
    # memory for those and the next.
    shuffle_buffer: int = 250_000
    shuffle_mib: int = 2048
    workers: int | None = None  # processes; by default one for each core, once there is much to do
    max_skip_rate: float = 0.1  # training stops when a larger fraction of records is unusable

    def __post_init__(self) -> None:
        super().__post_init__()
        is_fraction = self.holdout == "auto" or 0 <= self.holdout < 1
        require(is_fraction, "data.holdout must be auto, or at least 0 and below 1")
        require(self.checked_records >= 1, "data.checked_records must be at least 1")
        require(0 < self.crop <= 1, "data.crop must be above 0 and at most 1")
        require(self.negatives_per_picture >= 1, "data.negatives_per_picture must be at least 1")
        require(self.shuffle_buffer >= 1, "data.shuffle_buffer must be at least 1")
        require(self.shuffle_mib >= 1, "data.shuffle_mib must be at least 1")
        require((self.workers or 0) >= 0, "data.workers must be at least 0")
        require(0 <= self.max_skip_rate <= 1, "data.max_skip_rate must be between 0 and 1")
        for weight in self.mixture.values():
            require(0 < weight < math.inf, "data.mixture weights must be positive")

    @property
    def weights(self) -> dict[str, float]:
        """Every training source, with its weight."""
        return ({self.source: 1.0} if self.source else {}) | self.mixture
