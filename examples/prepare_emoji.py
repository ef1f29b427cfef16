"""Draw every emoji and write CSVs of their names.

Needs Debian's fonts-noto-color-emoji, unicode-data and unicode-cldr-core.

    python examples/prepare_emoji.py --languages de ja
    siglip data datasets/emoji/pairs.csv
"""

import argparse
import csv
import re
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, ImageDraw, ImageFont, features

FONT = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
LIST = Path("/usr/share/unicode/emoji/emoji-test.txt")
CLDR = Path("/usr/share/unicode/cldr/common")
FONT_SIZE = 109  # the font holds bitmaps of this size only
SIDE = 136


def english_names() -> dict[str, str]:
    lines = re.findall(r"; fully-qualified +# (\S+) E[\d.]+ (.+)", LIST.read_text("utf-8"))
    return dict(lines)


def translated_names(language: str) -> dict[str, str]:
    """CLDR writes emoji without their variation selectors."""
    return {
        entry.attrib["cp"]: entry.text or ""
        for folder in ("annotations", "annotationsDerived")
        for entry in ElementTree.parse(CLDR / folder / f"{language}.xml").iter("annotation")
        if entry.get("type") == "tts" and entry.text != "↑↑↑"  # which means "inherited"
    }


def file_of(emoji: str) -> str:
    return f"images/{'-'.join(f'{ord(character):x}' for character in emoji)}.png"


def write_table(path: Path, names: dict[str, str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(file_of(emoji), name) for emoji, name in names.items()]
        csv.writer(file).writerows([("image", "caption"), *rows])
    print(f"Wrote {len(names):,} pairs to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("datasets/emoji"))
    parser.add_argument("--languages", nargs="*", default=[], help="also write pairs_LANG.csv")
    args = parser.parse_args()
    translations = [CLDR / "annotations" / f"{language}.xml" for language in args.languages]
    for path in (FONT, LIST, *translations):
        if not path.exists():
            parser.error(f"{path} is missing: install the packages named at the top of this script")
    if not features.check("raqm"):
        parser.error("Pillow needs raqm to join emoji sequences: apt-get install libfribidi0")

    font, names = ImageFont.truetype(FONT, FONT_SIZE), english_names()
    # A sequence that is newer than the font comes out as several glyphs, or as none.
    names = {e: name for e, name in names.items() if 0 < font.getlength(e) <= SIDE}
    (args.out / "images").mkdir(parents=True, exist_ok=True)
    for emoji in names:
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        ImageDraw.Draw(picture).text((0, 4), emoji, font=font, embedded_color=True)
        picture.save(args.out / file_of(emoji))
    write_table(args.out / "pairs.csv", names)
    for language in args.languages:
        known = translated_names(language)
        found = {emoji: known.get(emoji.replace("\ufe0f", ""), "") for emoji in names}
        write_table(args.out / f"pairs_{language}.csv", {e: n for e, n in found.items() if n})


if __name__ == "__main__":
    main()
