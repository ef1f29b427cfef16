"""Pictures, tables and shards for the benchmarks of input."""

import io
import json
import os
import re
import sys
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

PHOTOGRAPHS = "/usr/share/backgrounds/mate/nature"  # of Debian's mate-backgrounds
CAPTION = "{}, a photograph of something or other on an old wooden table"
WORDS = re.findall(r"[A-Za-z]+", " ".join(topics.values()))  # English that every Python has


def caption(number: int) -> str:
    """Twelve words, of which the first is in no other caption."""
    start = number * 7919 % (len(WORDS) - 11)
    return " ".join([str(number), *WORDS[start : start + 11]])


def photographs(folder: str, side: int, count: int) -> list[bytes]:
    """Different squares of real photographs, saved at img2dataset's quality."""
    originals = [Image.open(path).convert("RGB") for path in sorted(Path(folder).glob("*.jpg"))]
    if not originals:
        sys.exit(f"{folder} has no photographs: `apt install mate-backgrounds`, or give --photos")
    rng, results = np.random.default_rng(0), []
    for number in range(count):
        original = originals[number % len(originals)]
        length = min(original.size) * rng.uniform(0.8, 1)
        left, top = rng.random(2) * (np.array(original.size) - length)
        box, encoded = (left, top, left + length, top + length), io.BytesIO()
        original.resize((side, side), Image.Resampling.LANCZOS, box).save(
            encoded, "JPEG", quality=95
        )
        results.append(encoded.getvalue())
    return results


def photo(side: int, seed: int) -> bytes:
    """Noise with a photograph's falling spectrum, so that it compresses about as well as one."""
    rng = np.random.default_rng(seed)
    pixels = np.full((side, side, 3), 128.0)
    for cells in (4, 16, 64, side // 4, side // 2):
        noise = rng.normal(0, 1, (cells, cells, 1)) + rng.normal(0, 0.3, (cells, cells, 3))
        layer = Image.fromarray((128 + 30 * noise).clip(0, 255).astype(np.uint8))
        smooth = np.asarray(layer.resize((side, side), Image.Resampling.BICUBIC))
        pixels += (smooth - 128.0) * 1.6 / cells**0.3
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_table(folder: Path, photos: list[bytes], rows: int) -> str:
    for number, jpeg in enumerate(photos):
        (folder / f"{number}.jpg").write_bytes(jpeg)
    with (folder / "pairs.csv").open("w") as file:
        file.write("filepath,title\n")
        for row in range(rows):
            file.write(f'{folder}/{row % len(photos)}.jpg,"{CAPTION.format(row)}"\n')
    return str(folder / "pairs.csv")


def write_shard(path: Path, photos: list[bytes], keys: range) -> str:
    """As img2dataset does: three files for a sample, each with pax attributes for its time."""
    with tarfile.open(path, "w") as archive:
        for key in keys:
            jpeg, text = photos[key % len(photos)], caption(key)
            about = {"caption": text, "key": f"{key:09}", "status": "success", "exif": "{}"}
            about |= {"url": f"https://example.com/{key}.jpg", "sha256": f"{key:064x}"}
            sample = {
                "jpg": jpeg,
                "json": json.dumps(about, indent=4).encode(),
                "txt": text.encode(),
            }
            for kind, content in sample.items():
                header = tarfile.TarInfo(f"{key:09}.{kind}")
                header.size, header.mtime = len(content), 1_700_000_000.5
                archive.addfile(header, io.BytesIO(content))
            archive.members.clear()  # A child's peak memory starts from this process's.
    return str(path)


def write_shards(folder: Path, photos: list[bytes], lengths: list[int], count: int) -> str:
    """`count` shards. After one of each length, they are links to those, which take no room."""
    folder.mkdir()
    for number in range(count):
        path = folder / f"{number:05}.tar"
        if number < len(lengths):
            write_shard(path, photos, range(sum(lengths[:number]), sum(lengths[: number + 1])))
        else:
            os.link(folder / f"{number % len(lengths):05}.tar", path)
    return f"{folder}/{{00000..{count - 1:05}}}.tar"
