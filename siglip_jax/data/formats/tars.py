"""WebDataset shards: the files of a sample share a name, and lie together."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from siglip_jax.data.classes import LEAST_PROBE, Labels, probe_labels
from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import captions, files
from siglip_jax.data.formats.clip_benchmark import read_benchmark
from siglip_jax.data.formats.split_names import MAX_FIGURES
from siglip_jax.data.formats.tar_members import DamagedTar, read_members
from siglip_jax.data.formats.tar_samples import Sample, group_samples
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import Mark, Picture, Record, ShardedSource, clean_captions
from siglip_jax.errors import UserError

MAX_PICTURE_BYTES = 256 << 20
MAX_JSON_BYTES = 16 << 20  # It may hold masks or boxes beside the caption.
MAX_LABEL_BYTES = 1 << 10
CAPTION_PROBE = 16  # samples


class TarShards(ShardedSource):
    """Captions come from `.txt` files, or from the `.json` key that `text_column` names.

    Where classes have names, labels come from `.cls` files instead.
    """

    def __init__(self, name: str, options: SourceOptions, shards: Sequence[str]):
        benchmark = read_benchmark(shards[0])
        if benchmark.templates and options.templates == SourceOptions.templates:
            options = dataclasses.replace(options, templates=benchmark.templates)
        super().__init__(name, options, shards)
        self.caption_a_line = benchmark.retrieval
        self.caption_kinds = (
            [options.text_column] if options.text_column else files.CAPTION_SUFFIXES
        )
        if benchmark.class_names and not options.text_column and not self._has_captions():
            if any(itertools.islice(self._stored_labels(), LEAST_PROBE)):
                self.own_labels = Labels(names=benchmark.class_names)
        elif options.class_names:
            labels = probe_labels(self._stored_labels(), options.class_names)
            self.own_labels = labels if labels.values else None
        texts = "a caption on each line" if self.caption_a_line else "captions"
        self.layout = f"tar shards with {'labels' if self.own_labels else texts}"

    def read_from(self, shard: int, start: Mark) -> Iterator[tuple[Record, Mark]]:
        path, count, mark = self.shards[shard], start.position, start
        try:
            for key, sample, offset in self._samples(path, self._limit, start.offset):
                mark = mark if offset == mark.offset else Mark(count, offset)
                record = self._record(f"{path}/{key}", self.record_index(shard, count), sample)
                record.negatives = captions.json_negatives(sample.get("json") or b"", self.options)
                yield record, mark
                count += 1
        except DamagedTar:
            yield self.damage(shard, count), mark

    def _samples(
        self, path: str, limit: Callable[[str], int], start: int = 0
    ) -> Iterator[tuple[str, Sample, int]]:
        chosen = list(filter(None, (self.options.image_column, self.options.text_column)))
        texts = {*self.caption_kinds, "json", "cls"}
        return group_samples(read_members(path, limit, start), texts, chosen)

    def _limit(self, name: str) -> int:
        """Files of other kinds, such as videos and arrays, are not read."""
        name, kind = name.lower(), files.suffix(name)
        if kind in files.IMAGE_SUFFIXES or name.endswith(f".{self.options.image_column}"):
            return MAX_PICTURE_BYTES
        if any(name.endswith(f".{kind}") for kind in self.caption_kinds):
            return captions.MAX_CAPTION_BYTES
        return {"json": MAX_JSON_BYTES, "cls": MAX_LABEL_BYTES}.get(kind, 0)

    def _has_captions(self) -> bool:
        """CLIP_benchmark's classes come without, so a list of classes nearby is not for these."""
        return any(record.texts for record in itertools.islice(self.read_shard(0), CAPTION_PROBE))

    def _stored_labels(self) -> Iterator[str]:
        def limit(name: str) -> int:
            return MAX_LABEL_BYTES if files.suffix(name) == "cls" else 0

        for path in self.shards:
            with contextlib.suppress(DamagedTar):  # which reading the shard will report
                yield from (_label(sample) for _, sample, _ in self._samples(path, limit))

    def _record(self, name: str, index: int, sample: Sample) -> Record:
        picture = self._picture_kind(name, sample)
        if picture is None:
            return Record(name, index, BadImage(f"no image ({_found(sample)})"), ())
        content = sample[picture]
        image: Picture = BadImage("image file above 256 MiB") if content is None else content
        if self.class_names:
            return self.class_record(name, index, image, _label(sample))
        kinds = (one for kind in self.caption_kinds for one in (kind, f"{picture}.{kind}"))
        if kind := next((kind for kind in kinds if kind in sample), None):
            if (content := sample[kind]) is None:
                return Record(name, index, image, (), why_no_text=captions.TOO_LONG)
            text = captions.text_of(name, content, self.options)
            lines = text.split("\n") if self.caption_a_line else [text]
            return Record(name, index, image, clean_captions(lines))
        if (content := sample.get("json", b"")) is None:
            return Record(name, index, image, (), why_no_text=".json file above 16 MiB")
        texts = captions.json_captions(content, self.options)
        if texts is None:
            fix = "set class_names" if "cls" in sample else "set text_column"
            fix = fix if len(sample) > 1 else "pack each beside its picture, with tar --sort=name"
            why = f"no caption ({_found(sample)}: {fix})"
            return Record(name, index, image, (), why_no_text=why)
        return Record(name, index, image, texts)

    def _picture_kind(self, name: str, sample: Sample) -> str | None:
        if self.options.image_column in sample:
            return self.options.image_column
        kinds = [kind for kind in sample if files.suffix(kind) in files.IMAGE_SUFFIXES]
        if len(kinds) > 1:
            raise UserError(f"{name} has pictures {', '.join(kinds)}: set image_column to one")
        return kinds[0] if kinds else None


def holds_pairs(path: str, least: int) -> bool:
    """Whether so many of a tar's first samples have a caption or a label, unlike an archive's."""
    kinds, count = {*files.CAPTION_SUFFIXES, "json", "cls"}, 0
    samples = group_samples(read_members(path, lambda _: 0), kinds, ())
    with contextlib.suppress(DamagedTar):
        for _, sample, _ in itertools.islice(samples, MAX_FIGURES):
            found = set(map(files.suffix, sample))
            count += bool(found & kinds and found & files.IMAGE_SUFFIXES)
    return count >= least


def _found(sample: Sample) -> str:
    return "found " + ", ".join(f".{kind}" for kind in sorted(sample))


def _label(sample: Sample) -> str:
    return (sample.get("cls") or b"").decode(errors="replace").strip()
