"""Built-in generated pictures: two coloured shapes, one left of or above the other."""

import functools
import io
import itertools
import random

from PIL import Image, ImageDraw

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.records import IndexedSource, Record
from siglip_jax.errors import UserError

SIDE = 64
BACKGROUND = (24, 24, 32)
COLOURS = {
    "red": (235, 40, 40),
    "green": (30, 190, 60),
    "blue": (50, 80, 255),
    "yellow": (250, 240, 50),
    "purple": (190, 50, 230),
    "brown": (150, 95, 35),
    "cyan": (40, 230, 240),
    "white": (245, 245, 245),
}
SHAPES = ("square", "ring", "triangle", "cross")
# With no "right of" or "below", a scene has one caption, so no paraphrase of it can leak.
RELATIONS = ("left of", "above")
TEST_SCENES = 256
PICTURES_PER_TRAINING_SCENE = 20

Thing = tuple[str, str]  # colour and shape
Scene = tuple[Thing, str, Thing]


class Scenes(IndexedSource):
    """The test split has one picture of each of 256 scenes that training never shows."""

    layout = "generated pictures with captions"
    splits = ("train", "test")

    def __init__(self, split: str, options: SourceOptions):
        super().__init__(f"scenes:{split}", options)
        self.split = split
        pairs = itertools.permutations(itertools.product(COLOURS, SHAPES), 2)
        scenes = [(first, relation, second) for first, second in pairs for relation in RELATIONS]
        random.Random(0).shuffle(scenes)
        if split == "train":
            self.scenes = scenes[TEST_SCENES:]
            self.size = len(self.scenes) * PICTURES_PER_TRAINING_SCENE
            self.test_split = "scenes:test"
        elif split == "test":
            self.scenes = scenes[:TEST_SCENES]
            self.size = TEST_SCENES
        else:
            raise UserError(f"scenes has no split {split!r}: use train or test")
        self.captions = [
            (f"a {' '.join(first)} {relation} a {' '.join(second)}",)
            for first, relation, second in self.scenes
        ]

    def record(self, index: int) -> Record:
        which = index % len(self.scenes)
        picture = functools.partial(draw, self.scenes[which], seed=index)
        return Record(f"{self.name}/{index}", index, picture, self.captions[which])


def draw(scene: Scene, seed: int) -> bytes:
    """The scene with jittered places and sizes, as a BMP, which costs little to encode."""
    first, relation, second = scene
    jitter = random.Random(seed).randint
    picture = Image.new("RGB", (SIDE, SIDE), BACKGROUND)
    pen = ImageDraw.Draw(picture)
    for (colour, shape), place in ((first, SIDE // 4), (second, 3 * SIDE // 4)):
        along, across = place + jitter(-1, 1), SIDE // 2 + jitter(-4, 4)
        x, y = (along, across) if relation == "left of" else (across, along)
        _draw_shape(pen, shape, COLOURS[colour], x, y, radius=jitter(12, 14))
    encoded = io.BytesIO()
    picture.save(encoded, "BMP")
    return encoded.getvalue()


def _draw_shape(
    pen: ImageDraw.ImageDraw, shape: str, fill: tuple[int, ...], x: int, y: int, radius: int
) -> None:
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if shape == "square":
        pen.rectangle((left, top, right, bottom), fill)
    elif shape == "ring":
        pen.ellipse((left, top, right, bottom), outline=fill, width=5)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        pen.rectangle((left, y - 3, right, y + 3), fill)
        pen.rectangle((x - 3, top, x + 3, bottom), fill)
