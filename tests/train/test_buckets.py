"""What the trainer does differently in a bucket, played out in a local folder."""

import json
import uuid

import pytest
from etils import epath

from siglip_jax.errors import UserError
from siglip_jax.train import lock, metrics
from siglip_jax.train.folder import RunFolder


@pytest.fixture
def bucket(tmp_path, tmp_path_factory, monkeypatch):
    uploads = tmp_path_factory.mktemp("uploads")

    def upload(path, text, encoding="utf-8"):
        """A bucket shows the old object or the new one, and never an empty file between them."""
        (whole := uploads / uuid.uuid4().hex).write_text(text, encoding)
        whole.replace(path)

    monkeypatch.setattr(type(epath.Path(tmp_path)), "write_text", upload)
    monkeypatch.setattr(lock, "is_remote", lambda _: True)
    monkeypatch.setattr(metrics, "is_remote", lambda _: True)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.5)
    return epath.Path(tmp_path)


def test_a_live_lease_is_respected_and_then_released(bucket):
    with lock.sole_writer(bucket) as check:
        with pytest.raises(UserError, match="another trainer"), lock.sole_writer(bucket):
            pass
        check()
    assert not list(bucket.iterdir())


def test_a_dead_trainers_lease_is_taken_over(bucket):
    (bucket / ".lease").write_text("of a trainer that was killed")
    with lock.sole_writer(bucket) as check:
        check()


def test_a_trainer_that_lost_its_lease_stops(bucket):
    with lock.sole_writer(bucket) as check:
        (bucket / ".lease").write_text("of a newer trainer")
        with pytest.raises(UserError, match="another trainer"):
            check()
    assert (bucket / ".lease").exists()


def test_metrics_are_uploaded_whole(bucket):
    folder = RunFolder(bucket)
    for start, steps in ((0, [1, 2, 3]), (2, [3, 4])):
        log = metrics.MetricsLog(folder, start)
        for step in steps:
            log.add({"step": step, "loss": 1.0})
        log.flush()
    lines = folder.metrics.read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]
