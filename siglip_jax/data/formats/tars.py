"""WebDataset shards: the files of a sample share a name up to the first dot, and lie together."""

import itertools
import json
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats import files
from siglip_jax.data.images import BadImage
from siglip_jax.data.records import Record, ShardedSource, clean_captions
from siglip_jax.errors import UserError


class TarShards(ShardedSource):
    """Captions come from `.txt` files, or from the `.json` key that `text_column` names.

    With the `class_names` option, labels come from `.cls` files instead.
    """

    def __init__(self, name: str, options: SourceOptions, shards: Sequence[str]):
        super().__init__(name, options, shards)
        if options.class_names:
            self.name_classes(None)

    def read_shard(self, shard: int) -> Iterator[Record]:
        path, count = self.shards[shard], 0
        try:
            for key, group in itertools.groupby(_members(path), lambda member: member[0]):
                sample = {kind: content for _, kind, content in group}
                yield self._record(f"{path}/{key}", self.record_index(shard, count), sample)
                count += 1
        except (tarfile.TarError, EOFError, zlib.error):
            yield self.damage(shard, count)

    def _record(self, name: str, index: int, sample: dict[str, bytes]) -> Record:
        found = "found " + ", ".join(f".{kind}" for kind in sorted(sample))
        image = self._image(name, sample)
        if image is None:
            return Record(name, index, BadImage(f"no image ({found})"), ())
        if self.class_names:
            label = sample.get("cls", b"").strip()
            return self.class_record(name, index, image, int(label) if label.isdigit() else None)
        texts = self._captions(name, sample)
        if texts is None:
            fix = "class_names" if "cls" in sample else "text_column"
            return Record(name, index, image, (), why_no_text=f"no caption ({found}: set {fix})")
        return Record(name, index, image, texts)

    def _image(self, name: str, sample: dict[str, bytes]) -> bytes | None:
        if self.options.image_column in sample:
            return sample[self.options.image_column]
        kinds = [kind for kind in sample if files.suffix(kind) in files.IMAGE_SUFFIXES]
        if len(kinds) > 1:
            raise UserError(f"{name} has pictures {', '.join(kinds)}: set image_column to one")
        return sample[kinds[0]] if kinds else None

    def _captions(self, name: str, sample: dict[str, bytes]) -> tuple[str, ...] | None:
        column, encoding = self.options.text_column, self.options.encoding
        if (column or "txt") in sample:
            with files.decoding(name, encoding):
                return clean_captions(sample[column or "txt"].decode(files.without_bom(encoding)))
        try:
            return clean_captions(json.loads(sample["json"])[column or "caption"])
        except (KeyError, ValueError, TypeError, AttributeError):  # absent, or not text
            return None


def _members(path: str) -> Iterator[tuple[str, str, bytes]]:
    """Each file's sample key, what follows the key's dot, and its content."""
    with files.open_binary(path) as file, tarfile.open(fileobj=file) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
            if member.isfile() and not files.is_hidden(member.name):
                folder, base = os.path.split(member.name.removeprefix("./"))
                key, _, kind = base.partition(".")
                content = archive.extractfile(member).read()  # type: ignore[union-attr]
                yield os.path.join(folder, key), kind.lower(), content
        # tarfile takes a cut or damaged header for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError
