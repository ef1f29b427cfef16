"""Datasets in memory."""

import collections
import contextlib
import io
import os
import pathlib
import pickle
import threading
import types

import grain
import numpy as np
import pytest
from PIL import Image

from siglip_jax.data.batches import ordered_batches
from siglip_jax.data.config import DataConfig, SourceOptions
from siglip_jax.data.images import ImageSpec, load_pixels
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.scan import name_id
from siglip_jax.data.skips import SkipLog
from siglip_jax.data.sources import fingerprint, open_run_sources, open_source
from siglip_jax.errors import UserError
from siglip_jax.storage import Path
from siglip_jax.workers import messages
from siglip_jax.workers.pool import worker_pool
from tests.data import corpus
from tests.data.corpus import SPEC, TOKENIZER, joined, make_pairs, stored, write_csv

Pair = collections.namedtuple("Pair", ["caption", "photo"])


def noise(count, seed=0):
    pictures = np.random.default_rng(seed).integers(0, 256, (count, 12, 10, 3), np.uint8)
    return [(picture, f"picture number {n}") for n, picture in enumerate(pictures)]


def read(source):
    return [(record.read(), *record.texts) for record in source.records()]


def batches_of(source, steps, positions=None, **options):
    config = DataConfig(**options)
    sources = open_run_sources(config, dataset=source)
    arguments = sources.split(sources.divide()).train, config, SPEC, TOKENIZER
    stream = training_batches(*arguments, batch_size=4, seed=0, positions=positions)
    with contextlib.closing(stream):
        return [next(stream) for _ in range(steps)]


class Lazy:
    def __init__(self, size, item):
        self.size, self.item, self.reads = size, item, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return self.item(index)


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        lambda pairs: [{"image": i, "text": t, "title": "no", "path": "no"} for i, t in pairs],
        lambda pairs: [types.SimpleNamespace(image=i, caption=[t]) for i, t in pairs],
        lambda pairs: [Pair(np.array([t]), {"bytes": i, "path": None}) for i, t in pairs],
        lambda pairs: grain.MapDataset.source(pairs).map(lambda pair: (pair[0], pair[1].encode())),
    ],
)
def test_items_may_be_of_many_kinds(wrap):
    assert read(open_source(wrap(make_pairs(3)))) == make_pairs(3)


def test_a_path_is_opened_and_a_source_is_returned(tmp_path):
    table = write_csv(tmp_path, make_pairs(2))
    assert read(open_source(pathlib.Path(table))) == read(open_source(Path(table))) == make_pairs(2)
    assert open_source(source := open_source(table)) is source
    options = SourceOptions(image_column="a", text_column="b", image_root=str(tmp_path))
    source = open_source([{"a": pathlib.Path("images/0001.png"), "b": "x", "text": "y"}], options)
    assert read(source) == [(corpus.picture(1), "x")]
    assert next(source.records()).name == str(tmp_path / "images/0001.png")


def test_pixels_are_those_that_inference_sees_also_in_a_worker():
    rgba = np.random.default_rng(0).integers(0, 256, (12, 10, 4), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = Image.open(
        io.BytesIO(corpus.encode(Image.fromarray(rgba[..., :3]), "JPEG", exif=exif))
    )
    images = [rgba, rgba[..., 0], rgba.transpose(2, 0, 1)[:3] / 255, Image.fromarray(rgba), turned]
    spec = ImageSpec(9, "bicubic")
    (batch,) = ordered_batches(open_source([(image, "x") for image in images]), spec, 8)
    np.testing.assert_array_equal(batch.pixels, [load_pixels(image, spec) for image in images])
    sent = pickle.loads(pickle.dumps(batch.records))
    assert [record.image for record in sent] == [record.read() for record in batch.records]


def test_a_bad_item_is_skipped_and_named():
    good = corpus.picture(0)
    items = [(good, "x"), (good, 1.5), (None, "x"), (np.zeros(3), "x"), (good, float("nan")), None]
    source = open_source(Lazy(7, items.__getitem__))
    (batch,) = ordered_batches(source, SPEC, 8, skipped=(log := SkipLog()))
    assert len(batch.records) == 1
    assert [name for name, _ in log.entries] == [f"<Lazy of 7 items>[{n}]" for n in range(1, 7)]
    assert log.entries[-1][1] == "unreadable item (IndexError)"


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "the list is empty"),
        (iter([]), "len\\(\\) and indexing"),
        ({"image": [b""], "text": ["x"]}, "a dict is no source"),
        (["a.jpg"], "holds 'a.jpg'"),
        (np.zeros((2, 4, 4, 3)), "needs items that each have an image and a text"),
        ([{"image": b"", "words": "x"}], "no caption column among 'image', 'words'"),
        ([{"image": b"", "text": np.arange(4)}], "has bytes in 'image' and ndarray in 'text'"),
        ([(b"", 3)], "set class_names"),
        (Lazy(3, lambda _: 1 / 0), "cannot read an item .ZeroDivisionError"),
        (grain.MapDataset.source([(b"", "x")]).repeat(), "endless"),
    ],
)
def test_a_dataset_of_the_wrong_shape_is_refused(dataset, message):
    with pytest.raises(UserError, match=message):
        open_source(dataset)


def test_opening_and_signing_read_few_items():
    dataset = Lazy(10**9, lambda n: (b"%d" % n, "x"))
    source = open_source(dataset)
    assert dataset.reads < 50
    fingerprint(source)
    assert dataset.reads < 500


def test_labels_give_classes():
    numbered = Lazy(10**6, lambda n: (b"", np.int64(n % 2)))
    source = open_source(numbered, SourceOptions(class_names=("cat", "dog")))
    assert (source.take([3])[0].texts, numbered.reads < 500) == (("a photo of a dog.",), True)
    numbered.classes = ["ant", "bee"]  # as in torchvision
    assert open_source(numbered).class_names == ("ant", "bee")
    worded = Lazy(3000, lambda n: {"image": b"", "label": "rare" if n == 1234 else "common"})
    assert open_source(worded).class_names == ("common", "rare")


def test_the_fingerprint_follows_the_pairs():
    pairs, many = noise(5), make_pairs(1) * 2000
    as_pil = [{"image": Image.fromarray(image), "text": text} for image, text in pairs]
    assert fingerprint(open_source(pairs)) == fingerprint(open_source(as_pil))
    others = pairs, noise(5, seed=1), pairs[::-1], many, [*many[1:], (many[0][0], "another")]
    assert len({fingerprint(open_source(other)) for other in others}) == len(others)


def test_two_datasets_are_not_confused_by_their_items_numbers():
    first, second = open_source(noise(20)), open_source(noise(20, seed=1))
    sources = open_run_sources(DataConfig(source="mine", holdout=0.25), dataset=first)
    splits = sources.split(division := sources.divide())
    assert (splits.train.size, splits.scored["mine"].source.size) == (15, 5)

    def seen(source):
        (batch,) = ordered_batches(source, SPEC, 20)
        names = (name_id(record.name) for record in batch.records)
        return sum(map(division.has_seen, batch.image_ids.tolist(), names))

    assert (seen(first), seen(second)) == (15, 0)
    changed = open_run_sources(sources.config, dataset=second).divide_again(division)
    assert changed.removed == ((),)


def test_training_is_as_on_files_and_resumes_exactly(tmp_path):
    pairs, options = noise(10), {"crop": 0.5, "flip": True, "workers": 0}
    table = write_csv(tmp_path, [(corpus.encode(Image.fromarray(i)), t) for i, t in pairs])
    unbroken = batches_of(open_source(pairs), 6, **options)
    for ours, theirs in zip(unbroken, corpus.train(table, 6, **options), strict=True):
        np.testing.assert_array_equal(ours.pixels, theirs.pixels)
        np.testing.assert_array_equal(ours.tokens, theirs.tokens)
    resumed = batches_of(open_source(pairs), 3, stored(unbroken[2]), **options)
    assert joined(resumed) == joined(unbroken[3:])


def test_only_a_dataset_that_is_cheap_to_copy_goes_to_the_workers(monkeypatch):
    def ran_here(ballast):
        image, here = corpus.picture(0), os.getpid()
        items = [ballast, lambda n: (image, "here" if os.getpid() == here else "there")]
        (batch,) = batches_of(open_source(Lazy(4, lambda n: items[1](n))), 1, workers=1)
        return (batch.tokens == TOKENIZER(["here"])).all()

    monkeypatch.setattr(messages, "CHEAP_BYTES", 100_000)
    with worker_pool(1):
        assert not ran_here(None)
        assert all(map(ran_here, [[b"%9000d" % n for n in range(20)], threading.Lock()]))


def test_a_hugging_face_dataset_gives_its_stored_bytes_and_classes():
    import datasets

    images, texts = zip(*make_pairs(3), strict=True)
    columns = {"img": list(images), "caption": list(texts), "label": [1, 0, 1]}
    dataset = datasets.Dataset.from_dict(columns | {"kind": ["b", "a", "c"]})
    dataset = dataset.cast_column("img", datasets.Image())
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    assert read(open_source(dataset.with_format("numpy"))) == make_pairs(3)
    assert isinstance(dataset[0]["img"], Image.Image)
    source = open_source(dataset.select([1, 2]), SourceOptions(label_column="label"))
    assert (source.class_names, source.labels.tolist()) == (("cat", "dog"), [0, 1])
    source = open_source(dataset.select([0, 1]), SourceOptions(label_column="kind"))
    assert source.class_names == ("a", "b")
    shouted = dataset.with_transform(lambda rows: {"image": rows["img"], "text": ["X"]})
    assert next(open_source(shouted).records()).texts == ("X",)
    with pytest.raises(UserError, match=r"splits train, test: .* dataset\['train'\]"):
        open_source(datasets.DatasetDict(train=dataset, test=dataset))
    with pytest.raises(UserError, match="IterableDataset is no source"):
        open_source(dataset.to_iterable_dataset())
