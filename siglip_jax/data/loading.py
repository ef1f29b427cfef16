"""Turn drawn records into the rows of a training batch. This is what the workers do."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from siglip_jax.data.batches import Loaded, load, start_downloads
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
from siglip_jax.data.negatives import Negatives, draw_negatives
from siglip_jax.data.order.draws import Draw, Position
from siglip_jax.data.order.reading import stored_record
from siglip_jax.data.picture_cache import PictureCache
from siglip_jax.data.records import IndexedSource, Record, Source, content_id
from siglip_jax.data.tokenizer import Tokenizer
from siglip_jax.workers.files import SharedFile

CACHED_CAPTIONS = 20_000


class TrainBatch(NamedTuple):
    pixels: np.ndarray | None  # uint8 [n, size, size, 3]
    tokens: np.ndarray  # int32 [n, length]
    image_ids: np.ndarray  # uint64 [n]: equal for copies of a file
    text_ids: np.ndarray  # uint64 [n]: equal for the same tokens, or the same class
    labels: np.ndarray  # int [n]: the class, or -1
    valid: np.ndarray  # bool [n]: False for a row of padding
    names: list[str]
    skipped: list[tuple[str, str]]  # the name of each unusable record, and the reason
    position: Position  # of this host, after this batch
    negatives: Negatives | None = None  # if a `negative_column` is named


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
        self.decode: Callable[..., np.ndarray]
        self.decode = load_as_formerly if former_pixels else load_training_pixels
        self.withheld = train.withheld
        self.has_negatives = any(part.options.negative_column for part in parts_of(train)[0])
        parts = enumerate(parts_of(train)[0])
        self.indexed = {number: part for number, part in parts if isinstance(part, IndexedSource)}
        is_constant = config.crop == 1 or spec is None
        sizes = {number: part.size for number, part in self.indexed.items() if is_constant}
        self.cache = PictureCache(sizes, spec.size if spec else 0)
        self.captions: dict[tuple[str, bool], tuple[np.ndarray, int]] = {}

    def load(self, draw: Draw, pixels: SharedFile | None, first_row: int) -> TrainBatch:
        """Writes the pictures to `pixels`, the whole batch's, and gives the rest of these rows."""
        records, (choices, flips, *crop_numbers) = self._records(draw), draw.uniform.T[:6]
        pictures = self._pictures(draw, records, random_crops(self.config.crop, *crop_numbers))
        image_ids, valid, skipped = [], [], []
        for row, (image_id, picture, fault) in enumerate(pictures):
            image_ids.append(image_id)
            valid.append(not (fault or image_id in self.withheld))
            skipped += [(records[row].name, fault)] if fault else []
            if pixels and self.spec:  # one at a time, while it is in the processor's cache
                if picture is None or not valid[row]:
                    picture = np.zeros((self.spec.size, self.spec.size, 3), np.uint8)
                elif self.config.flip and flips[row] < 0.5:
                    picture = mirrored(picture)
                pixels.write((first_row + row) * picture.nbytes, picture)
        tokens, text_ids = self._captions(records, choices.tolist())
        labels = np.array([-1 if r.label is None else r.label for r in records])
        arrays = tokens, np.array(image_ids, np.uint64), text_ids, labels, np.array(valid)
        negatives = self._negatives(records, draw.uniform[:, 6]) if self.has_negatives else None
        return TrainBatch(None, *arrays, [r.name for r in records], skipped, {}, negatives)

    def _records(self, draw: Draw) -> list[Record]:
        taken = {
            number: iter(part.take(draw.places[draw.parts == number, 0].tolist()))
            for number, part in self.indexed.items()
        }
        return [
            next(taken[part]) if part in taken else stored_record(draw.windows[where], *span)
            for part, (where, *span) in zip(draw.parts.tolist(), draw.places.tolist(), strict=True)
        ]

    def _pictures(
        self, draw: Draw, records: Sequence[Record], crops: np.ndarray
    ) -> Iterator[Loaded]:
        places = list(zip(draw.parts.tolist(), draw.places[:, 0].tolist(), strict=True))
        cached = list(itertools.starmap(self.cache.get, places))
        unread = iter(start_downloads(itertools.compress(records, map(operator.not_, cached))))
        for (part, index), loaded, crop in zip(places, cached, crops.tolist(), strict=True):
            if not loaded:
                decode = functools.partial(self.decode, spec=self.spec, crop=Crop(*crop))
                loaded = load(next(unread), decode if self.spec else None)
                self.cache.put(part, index, loaded)
            yield loaded

    def _captions(
        self, records: Sequence[Record], choices: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Class prompts are tokenised as zero-shot evaluation does it."""
        keys = [
            (r.texts[int(choice * len(r.texts))] if r.texts else "", r.label is not None)
            for r, choice in zip(records, choices, strict=True)
        ]
        tokens, text_ids = self._tokenize(keys)
        for row, record in enumerate(records):
            if record.label is not None:
                text_ids[row] = content_id(record.texts[0].encode())
        return tokens, text_ids

    def _negatives(self, records: Sequence[Record], choices: np.ndarray) -> Negatives:
        count, texts = self.config.negatives_per_picture, []
        for record, choice in zip(records, choices, strict=True):
            drawn = draw_negatives(record.negatives, count, choice)
            texts += drawn + [""] * (count - len(drawn))
        arrays = *self._tokenize([(text, False) for text in texts]), np.array([*map(bool, texts)])
        return Negatives._make(one.reshape(len(records), count, *one.shape[1:]) for one in arrays)

    def _tokenize(self, keys: Sequence[tuple[str, bool]]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and ids of texts, each given with whether it is a class prompt."""
        if len(self.captions) > CACHED_CAPTIONS:
            self.captions = {}
        known = self.captions  # Another thread may replace them meanwhile.
        new = {key for key in keys if key not in known}
        for prompts in (False, True):
            if texts := [text for text, is_prompt in new if is_prompt == prompts]:
                for text, row in zip(texts, self.tokenizer(texts, prompts=prompts), strict=True):
                    known[text, prompts] = row, content_id(row.tobytes())
        tokens, text_ids = zip(*(known[key] for key in keys), strict=True)
        return np.array(tokens), np.array(text_ids, np.uint64)
