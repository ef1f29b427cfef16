"""Training on shards: how well they mix, how hosts share them, and resuming."""

import collections
import contextlib
import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from siglip_jax.data.config import DataConfig
from siglip_jax.data.formats.tars import TarShards
from siglip_jax.data.mixture import mix
from siglip_jax.data.order import partition, windows
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError
from tests.data import corpus
from tests.data.corpus import joined, make_pairs, seen, stored, train, write_tar, write_tars


def write_shards(folder, lengths, padding=lambda shard: 0):
    """Pictures numbered through all the shards, each with so many bytes after its end."""
    starts = np.cumsum([0, *lengths]).tolist()
    for shard in range(len(lengths)):
        members = [
            (f"{n}.{kind}", content)
            for n in range(starts[shard], starts[shard + 1])
            for kind, content in (("png", corpus.picture(n) + bytes(padding(shard))), ("txt", b"a"))
        ]
        write_tar(folder / f"{shard:03}.tar", members)
    return folder


def names(batches):
    return [name for batch in batches for name in batch.names]


def on_hosts(spec, steps, rows, hosts, **options):
    return [train(spec, steps, rows * hosts, host=h, hosts=hosts, **options) for h in range(hosts)]


def test_every_batch_mixes_many_shards_and_an_epoch_has_each_record_once(tmp_path):
    lengths = [20, 45, 70, 121]
    write_shards(tmp_path, lengths)
    for shard in range(4, 256):
        os.link(tmp_path / f"{shard % 4:03}.tar", tmp_path / f"{shard:03}.tar")
    batches = train(tmp_path, 20, 1024, decode=False, shuffle_buffer=1500, workers=0)
    for batch in batches:
        counts = collections.Counter(map(os.path.dirname, batch.names))
        assert len(counts) >= 32
        assert max(counts.values()) <= 102
    assert len(set(names(batches[:16]))) == 64 * sum(lengths) == 16 * 1024


def test_the_sources_of_a_mixture_share_the_open_shards_by_weight(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_shards(tmp_path / name, [16])
        for shard in range(1, 96):
            os.link(tmp_path / name / "000.tar", tmp_path / name / f"{shard:03}.tar")
    mixture = mix([open_source(str(tmp_path / name)) for name in "ab"], [3, 1])
    arguments = mixture, DataConfig(), corpus.SPEC, corpus.TOKENIZER
    with contextlib.closing(training_batches(*arguments, batch_size=1000, seed=0)) as batches:
        shards = {Path(name).parent for name in next(batches).names}
    assert collections.Counter(shard.parent.name for shard in shards) == {"a": 48, "b": 16}


@pytest.mark.parametrize("lengths", [[10, 110], [120], [3, 0, 90, 7, 20]])
@pytest.mark.parametrize("hosts", [2, 3])
def test_hosts_with_unequal_shards_see_each_record_once_in_each_epoch(tmp_path, lengths, hosts):
    parts = on_hosts(write_shards(tmp_path, lengths), 4, 120 // hosts, hosts, shuffle_buffer=7)
    for epoch in zip(*parts, strict=True):
        assert sorted(seen(epoch)) == list(range(120))


def test_parts_that_were_misjudged_by_their_bytes_even_out(tmp_path, monkeypatch):
    monkeypatch.setattr(partition, "COUNTED_BYTES", 0)
    spec = write_shards(tmp_path, [20, 100, 30], lambda shard: 9000 * (shard == 0))
    parts = on_hosts(spec, 9, 50, 3, decode=False)
    counts = [collections.Counter(names(b for s in parts for b in s[:n])) for n in (1, 3, 6, 9)]
    assert len(counts[0]) < 150
    assert [(len(one), set(one.values())) for one in counts[1:]] == [(150, {n}) for n in (3, 6, 9)]


@pytest.mark.parametrize(("before", "after"), [(1, 3), (2, 1), (3, 2), (2, 6)])
def test_other_hosts_go_on_with_what_is_left_of_the_epoch(tmp_path, before, after):
    spec = write_shards(tmp_path, [100, 150, 110])
    first = on_hosts(spec, 180 // (6 * before), 6, before, shuffle_buffer=6)
    done = set(seen(batch for part in first for batch in part))
    positions = stored(*(part[-1] for part in first))
    steps = 180 // (6 * after) + 8  # past the end of the epoch
    second = on_hosts(spec, steps, 6, after, shuffle_buffer=6, positions=positions)
    is_same_epoch = lambda batch: batch.position["streams"][0]["place"]["inherited"]  # noqa: E731
    counts = [len(list(filter(is_same_epoch, part))) for part in second]
    assert max(counts) < steps
    early = seen(b for part, count in zip(second, counts, strict=True) for b in part[:count])
    rest = seen(b for part, count in zip(second, counts, strict=True) for b in part[: count + 1])
    assert set(rest) >= set(range(360)) - done
    assert len(set(early)) == len(early)
    assert len(done & set(early)) < 9 * before  # a window of each host
    again = on_hosts(spec, 5, 6, after, shuffle_buffer=6, positions=stored(*(s[1] for s in second)))
    assert list(map(joined, again)) == [joined(part[2:7]) for part in second]


def test_a_position_of_format_version_1_goes_on_with_its_epoch(tmp_path):
    """As `ef421ca` left it after 4 batches of 4: all of shard 2, and 4 records of shard 0."""
    stream = {"start": [0, 1, 0], "used": 4, "window": 4, "done": []}
    position = {"format_version": 1, "examples": 16, "streams": [stream]}
    batches = train(write_tars(tmp_path, make_pairs(36)), 15, positions=[position])
    assert sorted(seen(batches[:6])) == list(range(24))
    assert sorted(seen(batches[6:])) == list(range(36))
    assert batches[-1].position["former_pixels"]


def test_resuming_reads_one_window_again_and_not_the_shards_before_it(tmp_path, monkeypatch):
    spec = write_shards(tmp_path, [600, 600])
    batches = train(spec, 50, 20, shuffle_buffer=50, decode=False)
    source, config = open_source(str(spec)), DataConfig(shuffle_buffer=50, workers=0)
    arguments = source, config, corpus.SPEC, corpus.TOKENIZER
    resumed = training_batches(*arguments, batch_size=20, seed=0, positions=stored(batches[-2]))
    read, record = [], TarShards._record
    monkeypatch.setattr(TarShards, "_record", lambda *given: read.append(1) or record(*given))
    with contextlib.closing(resumed):
        assert next(resumed).names == batches[-1].names
    assert len(read) <= 4 * 52  # with those that are read ahead


@pytest.mark.parametrize("compress", [False, True])
def test_the_buffer_is_bounded_in_bytes_and_a_moved_source_resumes(tmp_path, monkeypatch, compress):
    spec = write_shards(tmp_path / "a", [70, 50], lambda _: 50_000)
    for shard in sorted(spec.iterdir()) * compress:
        shard.write_bytes(gzip.compress(shard.read_bytes(), 1))
    sizes, finish = [], windows.Window.finish

    def measured(window):
        spans, rests = finish(window)
        sizes.append(os.fstat(window.file.descriptor).st_size)
        return spans, rests

    monkeypatch.setattr(windows.Window, "finish", measured)
    batches = train(spec, 40, shuffle_mib=1)
    assert sorted(seen(batches[:30])) == list(range(120))
    assert 2**18 < max(sizes) < 2**19 * 1.05 + 2 * 51_000
    moved = shutil.move(spec, tmp_path / ("a much longer name" * 10))
    resumed = train(moved, 25, shuffle_mib=1, positions=stored(batches[14]))
    assert joined(resumed) == joined(batches[15:])


def test_a_shard_that_was_packed_anew_or_removed_does_not_derail_a_resume(tmp_path):
    spec = write_shards(tmp_path, [40, 40, 40])
    before = train(spec, 15, shuffle_buffer=6)
    write_shards(tmp_path, [40, 40], lambda _: 700)
    (tmp_path / "002.tar").unlink()
    after = train(spec, 11, shuffle_buffer=6, positions=stored(before[-1]))
    assert all(batch.valid.all() for batch in after)
    assert set(seen(before + after)) >= set(range(80))


def test_a_source_that_has_been_emptied_ends_in_an_error(tmp_path):
    source = open_source(str(write_shards(tmp_path, [8, 8])))
    arguments = source, DataConfig(), corpus.SPEC, corpus.TOKENIZER
    batches = training_batches(*arguments, batch_size=4, seed=0)
    write_shards(tmp_path, [0, 0])
    with pytest.raises(UserError, match="no records left"):
        next(batches)


@pytest.mark.parametrize("write", corpus.STREAMS)
def test_reading_can_begin_at_every_mark(tmp_path, write):
    source = open_source(str(write(tmp_path, make_pairs(21))))
    marked = list(source.read_from(1, partition.Mark()))
    assert len({mark for _, mark in marked}) > 3
    for _, mark in marked:
        assert list(source.read_from(1, mark)) == marked[mark.position :]
