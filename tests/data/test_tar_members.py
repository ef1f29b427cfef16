"""The quick way through a tar's headers, against tarfile."""

import contextlib
import io
import random
import tarfile

import pytest

from siglip_jax.data.formats.tar_members import DamagedTar, read_members

NAMES = ["a.jpg", "./b.txt", "猫.jpg", "x" * 100, "d/" * 60 + "e.jpg", "caf\udce9.jpg", "f.json"]


def archive(kind, mtime):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=kind) as tar:
        for size, name in zip([5, 0, 512, 513, 1, 40, 1500], NAMES, strict=True):
            folder, file = tarfile.TarInfo(f"folder{size}"), tarfile.TarInfo(name)
            folder.type, file.size, file.mtime = tarfile.DIRTYPE, size, mtime
            tar.addfile(file, io.BytesIO(random.Random(size).randbytes(size)))
            tar.addfile(folder)
    return content.getvalue()


def by_tarfile(path):
    found = []
    with contextlib.suppress(tarfile.TarError), tarfile.open(path) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            found.append((member.name.removeprefix("./"), tar.extractfile(member).read()))
    return found


def by_us(path, start=0):
    found = []
    with contextlib.suppress(DamagedTar):
        found.extend(read_members(str(path), lambda _: 10_000, start))
    return found


@pytest.mark.parametrize("mtime", [7, 7.5])
@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_whole_cut_or_with_a_changed_byte(tmp_path, kind, mtime):
    whole, path, rng = archive(kind, mtime), tmp_path / "a.tar", random.Random(0)
    path.write_bytes(whole)
    members = by_us(path)
    assert [member[:2] for member in members] == by_tarfile(path)
    assert len(members) == len(NAMES)
    assert all(by_us(path, member[2]) == members[n:] for n, member in enumerate(members))
    for place in rng.sample(range(len(whole.rstrip(b"\0"))), 60):
        for damaged in (whole[:place], whole[:place] + b"7" + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert [member[:2] for member in by_us(path)] == by_tarfile(path)
