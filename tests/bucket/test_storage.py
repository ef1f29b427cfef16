"""Paths, reading, writing and the lease, through gcsfs."""

import json
import random
import subprocess
import sys
import time

import numpy as np
import pytest

from siglip_jax.checkpoints.runs import latest_step, set_aside_damaged
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.cli.main import main
from siglip_jax.errors import Outage, UserError
from siglip_jax.storage import Path, lock, outages
from siglip_jax.storage.blocks import BLOCK
from siglip_jax.storage.writing import new_folder
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.hooks.hook import Run
from siglip_jax.train.hooks.metrics_file import MetricsFile

pytestmark = pytest.mark.bucket
LARGE = random.Random(0).randbytes(5 * BLOCK + 12345)


def test_it_behaves_as_a_folder_on_a_disk_does(bucket, tmp_path):
    def observed(root):
        for name in ("a.txt", "empty", "b/c [1].txt", "b/d/e.txt", "b2/f.txt", "b/.g.txt"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("" if name == "empty" else f"é {name}")
        seen = [
            sorted(path.name for path in root.iterdir()),
            sorted((root / "b").files()),
            [str(path.relative_to(root)) for path in root.glob("b*/*.txt")],
            [((root / name).exists(), (root / name).is_dir()) for name in ("a", "a.txt", "b")],
            [(root / name).read_text() for name in ("empty", "b/c [1].txt")],
        ]
        with pytest.raises(FileNotFoundError, match=r"missing\.txt"):
            (root / "missing.txt").read_bytes()
        (root / "b").rmtree()
        return seen, sorted(root.files())

    assert observed(bucket) == observed(Path(tmp_path / "Thesis [2026]"))
    assert bucket.resolve() == bucket


def test_another_hosts_new_file_shows_at_once(bucket):
    (bucket / "mine").write_text("1")
    assert [path.name for path in bucket.iterdir()] == ["mine"]
    assert not (bucket / "theirs").exists()
    code = "import sys, fsspec; fsspec.filesystem('gs').pipe_file(sys.argv[1], b'2')"
    subprocess.run([sys.executable, "-c", code, bucket / "theirs"], check=True)
    assert (bucket / "theirs").exists()
    assert [path.name for path in bucket.iterdir()] == ["mine", "theirs"]


def test_any_part_of_a_large_file_reads_as_written(bucket, server):
    (bucket / "large").write_bytes(LARGE)
    assert (bucket / "large").read_bytes() == LARGE
    rng = random.Random(1)
    with (bucket / "large").open("rb") as file:
        for start in [BLOCK - 1, len(LARGE), *rng.sample(range(len(LARGE)), 20)]:
            file.seek(start)
            assert file.read(length := rng.randrange(2 * BLOCK)) == LARGE[start : start + length]


def test_blocks_are_fetched_ahead_and_once(bucket, server):
    (bucket / "large").write_bytes(LARGE)
    server.reset()
    with (bucket / "large").open("rb") as file:
        file.read(BLOCK + 1)
        deadline = time.monotonic() + 20
        while not any(f"bytes={5 * BLOCK}-" in request for request in server.requests):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert file.read() == LARGE[BLOCK + 1 :]
    assert len([request for request in server.requests if "bytes=" in request]) == 6


def test_a_read_that_is_cut_off_goes_on_where_it_was(bucket, server):
    (bucket / "large").write_bytes(LARGE)
    server.fail(0.5, lambda request: f"bytes={3 * BLOCK}-" in request, how="cut")
    with (bucket / "large").open("rb") as file:
        assert file.read() == LARGE
    assert server.failed
    assert len([request for request in server.requests if "bytes=0-" in request]) == 1


def test_an_endless_outage_is_no_mistake_of_the_users(bucket, server, monkeypatch, capsys):
    (bucket / "model.json").write_text("{}")
    monkeypatch.setattr(outages, "RETRY_SECONDS", 0)
    server.fault = lambda request: 503 if "bytes=" in request else None
    assert main(["eval", str(bucket), "scenes:test"]) == 75
    (line,) = [x for x in capsys.readouterr().err.splitlines() if not x.startswith("Reading ")]
    assert "model.json has not answered" in line
    assert not issubclass(Outage, OSError | ValueError)  # which readers take for damage


@pytest.mark.parametrize(
    ("workdir", "status", "message"),
    [
        ("gs://bucket/run", 403, "Access denied"),
        ("gs://bucket/run", 401, "Access denied"),
        ("gs://misspelt/run", None, "No such file or bucket"),
        ("gs://bucket/run#2", None, "no # or ?"),
        ("s3://bucket/run", None, "must be local, or on gs://"),
        ("gcs://bucket/run", None, "neither a local path nor a gs:// or s3:// one"),
    ],
)
def test_mistakes_end_at_once_in_one_line(bucket, server, capsys, workdir, status, message):
    server.fault = lambda request: status
    assert main(["train", "quickstart", "--workdir", workdir]) == 1
    (line,) = [x for x in capsys.readouterr().err.splitlines() if not x.startswith("Reading ")]
    assert message in line


@pytest.mark.parametrize("struck", ["progress/metadata", "manifest.ocdbt"])  # one for each client
def test_a_refused_checkpoint_is_not_a_damaged_one(bucket, server, struck):
    with Checkpoints(bucket, keep=2) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"a": np.ones(3)}, {"b": np.ones(3)}, {})
    server.fault = lambda request: 400 if "checkpoints/2" in request and struck in request else None
    with pytest.raises(UserError, match="could not read"):
        set_aside_damaged(bucket)
    assert latest_step(bucket) == 2


def test_a_new_folder_arrives_with_its_sub_folders_or_not_at_all(bucket):
    with pytest.raises(ZeroDivisionError), new_folder(bucket) as folder:
        (folder / "a").write_text(str(1 / 0))
    assert not bucket.exists()
    with new_folder(bucket) as folder:
        (folder / "a").mkdir()
        (folder / "a/b").write_text("c")
    assert (bucket / "a/b").read_text() == "c"
    with pytest.raises(UserError, match="already exists"), new_folder(bucket):
        pass


def test_an_upload_that_broke_off_is_no_model_and_can_be_repeated(bucket, monkeypatch):
    def export(*names):
        with new_folder(bucket) as folder:
            for name in names:
                (folder / name).write_text(name)

    write = type(bucket).write_bytes

    def all_but_the_last(path, data):
        if len(list(bucket.files())) == 3:
            raise Outage("no answer")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(type(bucket), "write_bytes", all_but_the_last)
        with pytest.raises(Outage):
            export("a", "config.json", "weights")
    assert sorted(bucket.files()) == ["a", "arrivals.siglip-unfinished", "weights"]
    export("export.json", "graph")
    assert sorted(bucket.files()) == ["export.json", "graph"]


def test_metrics_are_uploaded_whole(bucket):
    folder = RunFolder(bucket)
    for start, steps in ((0, [1, 2, 3]), (2, [3, 4])):
        run, log = Run(None, folder, None, start, folder.rows()[:start]), MetricsFile()
        log.start(run)
        for step in steps:
            log.on_log(run, {"step": step, "loss": 1.0})
        log.flush(run)
    lines = folder.metrics.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 1.0)


@pytest.mark.usefixtures("quick_lease")
class TestLease:
    def test_a_live_one_is_respected_and_then_released(self, bucket):
        with lock.sole_writer(bucket) as check:
            with pytest.raises(UserError, match="another trainer"), lock.sole_writer(bucket):
                pass
            check()
        assert not bucket.exists()

    def test_a_dead_trainers_is_taken_over(self, bucket):
        (bucket / ".lease").write_text("of a trainer that was killed")
        with lock.sole_writer(bucket) as check:
            check()

    def test_a_trainer_that_lost_it_stops(self, bucket):
        with lock.sole_writer(bucket) as check:
            (bucket / ".lease").write_text("of a newer trainer")
            with pytest.raises(UserError, match="another trainer"):
                check()
        assert (bucket / ".lease").read_text() == "of a newer trainer"

    def test_it_is_renewed_again_after_an_outage(self, bucket, server, monkeypatch):
        monkeypatch.setattr(outages, "RETRY_SECONDS", 0)
        with lock.sole_writer(bucket):
            server.fault = lambda request: 503
            while len(server.failed) < 7:  # gcsfs gives up after six.
                time.sleep(0.1)
            server.reset()
            time.sleep(2)
            with pytest.raises(UserError, match="another trainer"), lock.sole_writer(bucket):
                pass
