import collections
import contextlib
import os
import shutil
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

from siglip_jax.data import holdout
from siglip_jax.data.batches import map_records
from siglip_jax.data.config import DataConfig
from siglip_jax.data.crops import random_crops
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.skips import SkipLog
from siglip_jax.data.sources import open_source, open_splits
from siglip_jax.errors import UserError
from siglip_jax.workers.pool import worker_pool
from tests.data import corpus
from tests.data.corpus import (
    TOKENIZER,
    WRITERS,
    joined,
    make_pairs,
    seen,
    stored,
    train,
    write_csv,
    write_tars,
)


@pytest.fixture(scope="class")
def three_workers():
    """For every source in turn."""
    with worker_pool(3):
        yield 3


class TestInWorkersAsWithout:
    @pytest.mark.parametrize("write", WRITERS)
    def test_resume_is_exact_across_epochs(self, tmp_path, write, three_workers):
        spec = write(tmp_path, make_pairs(23, corrupt={5}))
        options = {"hosts": 2, "shuffle_buffer": 5, "flip": True}
        unbroken = [train(spec, 14, host=host, workers=0, **options) for host in range(2)]
        options["workers"] = three_workers
        assert any(batch.skipped for batches in unbroken for batch in batches)
        # With random access, a position is a count alone, whatever the format.
        for step in (1, 4, 5, 6, 9) if write in (write_csv, *corpus.STREAMS) else (1,):
            positions = stored(*(batches[step - 1] for batches in unbroken))
            for host in range(2):
                resumed = train(spec, 14 - step, host=host, positions=positions, **options)
                assert joined(resumed) == joined(unbroken[host][step:])
                assert stored(*resumed) == stored(*unbroken[host][step:])

    @pytest.mark.parametrize("write", [write_csv, write_tars])
    def test_an_ordered_pass(self, tmp_path, write, three_workers):
        source = open_source(str(write(tmp_path, make_pairs(150, corrupt={70}))))
        batches = list(corpus.ordered_batches(source, corpus.SPEC, 64, skipped=(log := SkipLog())))
        assert [n for b in batches for n in corpus.numbers(b.pixels)] == [
            *range(70),
            *range(71, 150),
        ]
        assert log.reasons == {"truncated or damaged image": 1}
        processes = {pid for _, pid in map_records(lambda _: os.getpid(), source.records())}
        assert processes <= {child.pid for child in psutil.Process().children()}

    def test_a_small_source_is_decoded_once_by_them_all(self, tmp_path, three_workers):
        config = DataConfig(source=str(write_csv(tmp_path, make_pairs(96))), workers=three_workers)
        arguments = open_splits(config)[0], config, corpus.SPEC, TOKENIZER
        with contextlib.closing(training_batches(*arguments, batch_size=96, seed=0)) as batches:
            for _ in range(6):  # all that may have been begun before the first was done
                next(batches)
            shutil.rmtree(tmp_path / "images")
            assert all(sorted(seen([next(batches)])) == list(range(96)) for _ in range(8))


@pytest.mark.parametrize(("write", "count"), [(write_csv, 24), (write_csv, 1040), (write_tars, 24)])
def test_each_epoch_has_every_pair_once_in_a_new_order(tmp_path, write, count):
    spec = write(tmp_path, make_pairs(count))
    batches = train(spec, 8, count // 4, shuffle_buffer=5)
    first, second = seen(batches[:4]), seen(batches[4:])
    assert sorted(first) == sorted(second) == list(range(count))
    assert len({tuple(first), tuple(second), tuple(seen(train(spec, 4, count // 4, seed=1)))}) == 3
    tokens = np.concatenate([batch.tokens for batch in batches[:4]])
    np.testing.assert_array_equal(tokens, TOKENIZER([f"picture number {n}" for n in first]))


def test_the_sequence_depends_on_neither_hosts_nor_batch_size(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)
    pairs = [(corpus.encode(Image.fromarray(pixels)), "") for pixels in noise]
    rows = corpus.save_pictures(tmp_path, pairs)
    content = [{"image": path, "caption": ["1", "2", "3"]} for path, _ in rows]
    spec = corpus.write_json(tmp_path / "pairs.json", content)
    options = {"crop": 0.3, "flip": True}
    alone = train(spec, 9, 4, workers=0, **options)
    assert len({pixels.tobytes() for batch in alone for pixels in batch.pixels}) == 36
    assert len({text for batch in alone for text in batch.text_ids}) == 3
    parts = [
        train(spec, 4, 6, host=host, hosts=3, positions=stored(alone[2]), **options)
        for host in range(3)
    ]
    assert joined([b for step in zip(*parts, strict=True) for b in step]) == joined(alone[3:])


@pytest.mark.parametrize("hosts", [3, 6])
def test_hosts_share_out_shards_even_when_there_are_fewer(tmp_path, hosts):
    spec = write_tars(tmp_path, make_pairs(36))
    parts = [seen(train(spec, 3, 12, host=host, hosts=hosts)) for host in range(hosts)]
    assert sorted(n for share in parts for n in share) == list(range(36))


def test_an_unusable_record_leaves_padding_and_no_repeat(tmp_path):
    pairs = make_pairs(8, corrupt={3})
    pairs[5] = (pairs[5][0], "")
    spec = write_csv(tmp_path, pairs)
    (tmp_path / "images/0001.png").unlink()
    for batch in train(spec, 2, 8):
        assert batch.pixels.shape == (8, 8, 8, 3)
        assert sorted(seen([batch])) == [0, 2, 4, 6, 7]
        assert sorted((name[-8:], reason) for name, reason in batch.skipped) == [
            ("0001.png", "missing image file"),
            ("0003.png", "truncated or damaged image"),
            ("0005.png", "empty caption"),
        ]


def test_training_stops_above_the_skip_rate(tmp_path):
    spec = write_csv(tmp_path, make_pairs(20, corrupt={0, 1, 2}))
    with pytest.raises(UserError, match=r"truncated or damaged image.*max_skip_rate"):
        train(spec, 60, 20)
    assert len(seen(train(spec, 60, 20, max_skip_rate=0.2))) == 60 * 17
    assert not [thread for thread in threading.enumerate() if "grain" in thread.name]


@pytest.mark.parametrize("write", [write_csv, *corpus.STREAMS])
def test_fewer_pairs_than_a_batch(tmp_path, write):
    with pytest.raises(UserError, match="6 pairs to train on, fewer than one batch of 8"):
        train(write(tmp_path, make_pairs(6)), 0, 8)


def test_a_position_from_a_newer_version_is_refused():
    with pytest.raises(UserError, match="newer"):
        train("scenes", 0, positions=[{"format_version": 3}])


def test_ids_match_copies_and_equal_tokens(tmp_path):
    one, two, three = (corpus.picture(n) for n in range(3))
    spec = write_csv(tmp_path, [(one, "a"), (one, "b"), (two, "c"), (three, "C")])
    (batch,), (undecoded,) = train(spec, 1), train(spec, 1, decode=False)
    order = np.argsort(corpus.numbers(batch.pixels))
    images, texts = batch.image_ids[order], batch.text_ids[order]
    assert (images[0], texts[2]) == (images[1], texts[3])
    assert len(set(images)) == len(set(texts)) == 3
    assert undecoded.pixels is None
    np.testing.assert_array_equal(undecoded.image_ids, batch.image_ids)


def test_stratified_batches_balance_a_long_tail(tmp_path):
    labels = ["common"] * 20 + ["rare"] * 3 + ["single"]
    pairs = [(corpus.picture(n), label) for n, label in enumerate(labels)]
    spec = write_csv(tmp_path, pairs, header=("image", "label"))
    batches = train(spec, 10, 6, stratify=True, templates=("{} 1", "{} 2"))
    for batch in batches:
        assert list(collections.Counter(labels[n] for n in seen([batch])).values()) == [2, 2, 2]
        assert len(set(batch.text_ids)) == 3
    assert sorted(n for n in seen(batches) if n < 20) == list(range(20))
    assert len({row.tobytes() for batch in batches for row in batch.tokens}) == 6
    with pytest.raises(UserError, match="stratify needs class labels"):
        train("scenes", 0, stratify=True)


def test_a_mixture_follows_its_weights_and_resumes(tmp_path):
    pairs = make_pairs(42)
    table = write_csv(tmp_path, pairs[:12])
    options = {"mixture": {str(write_tars(tmp_path, pairs[12:])): 3}, "shuffle_buffer": 4}
    batches = train(table, 10, 8, **options)
    assert {sum(n < 12 for n in seen([batch])) for batch in batches} == {2}
    assert sorted(n for n in seen(batches[:6]) if n < 12) == list(range(12))
    assert joined(train(table, 7, 8, positions=stored(batches[2]), **options)) == joined(
        batches[3:]
    )


def test_flips_mirror_about_half_of_the_pictures(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    spec = write_csv(tmp_path, [(corpus.encode(Image.fromarray(pixels)), "x")] * 10)
    drawn = [one.tobytes() for batch in train(spec, 20, 10, flip=True) for one in batch.pixels]
    assert set(drawn) == {pixels.tobytes(), pixels[:, ::-1].tobytes()}
    assert 70 < drawn.count(pixels.tobytes()) < 130


@pytest.mark.parametrize("least", [0.05, 0.9, 1.0])
def test_crops_stay_inside_and_span_the_range_of_areas(least):
    left, top, width, height = random_crops(least, *np.random.default_rng(0).random((4, 5000))).T
    assert min(left.min(), top.min()) >= 0
    assert max((left + width).max(), (top + height).max()) <= 1 + 1e-12
    np.testing.assert_allclose(np.quantile(width * height, [0, 1]), [least, 1], atol=0.01)
    assert np.abs(np.log(width / height)).max() <= np.log(4 / 3) + 1e-12


@pytest.mark.parametrize("scan", [20_000, 30])
@pytest.mark.parametrize("write", [write_csv, write_tars])
def test_a_holdout_shares_no_picture_with_training(tmp_path, monkeypatch, write, scan):
    monkeypatch.setattr(holdout, "SCAN", scan)
    spec = write(tmp_path, make_pairs(40) * 2)  # every picture under two names
    _, held_out = open_splits(DataConfig(source=str(spec), holdout=0.25))
    (batch,) = corpus.ordered_batches(held_out, corpus.SPEC, 100)
    held = set(corpus.numbers(batch.pixels))
    assert len(held) == 10 if scan > 80 else 5 <= len(held) <= 8
    assert len(batch.records) == held_out.size
    for seed in (0, 1):
        assert set(seen(train(spec, 10, 8, holdout=0.25, seed=seed))) == set(range(40)) - held


@pytest.mark.parametrize(
    "options",
    [{"holdout": 1}, {"crop": 0}, {"workers": -1}, {"mixture": {"a": -1}}, {"encoding": "ansi?"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        DataConfig(**options)
