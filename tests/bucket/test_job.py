"""The cluster job: real hosts train from shards in the bucket into a run folder there."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import siglip_jax
from siglip_jax.checkpoints.runs import all_checkpoints, latest_step, read_run
from siglip_jax.cli.main import main
from siglip_jax.storage import Path
from tests.bucket.server import Server, upload
from tests.bucket.settings import QUICK_TO_COMPILE
from tests.data.corpus import write_scene_shards
from tests.train import small
from tests.train.hosts import run_hosts

pytestmark = [pytest.mark.bucket, pytest.mark.xdist_group("job")]
ROOT = "gs://bucket/Job [2026]"
SETTINGS = {
    "data.source": f"{ROOT}/shards/{{0..5}}.tar",
    "data.eval_source": f"{ROOT}/shards/6.tar",
    "data.shuffle_buffer": 8,  # so that shards are read all through the run
    "data.crop": 0.7,
    "steps": 24,
    "checkpoint_every": 8,
    "compute.fsdp": 2,
    **QUICK_TO_COMPILE,
}
OUTAGE_SECONDS = 120


@pytest.fixture(scope="module")
def job(running_server, tmp_path_factory):
    upload(write_scene_shards(tmp_path_factory.mktemp("shards"), 7, 20), Path(ROOT, "shards"))

    def launch(name, changes=None, hosts=2, **options):
        """Each time on new machines, whose working folders must stay empty."""
        machines = tmp_path_factory.mktemp("machines")
        settings = SETTINGS | (changes or {})
        result = run_hosts(f"{ROOT}/{name}", settings, hosts=hosts, cwd=machines, **options)
        assert not list(machines.glob("*/*"))
        return result

    return launch


@pytest.fixture(scope="module")
def stormy(job, running_server):
    """A run whose bucket fails from the first array of its first checkpoint on. It goes on beside
    the other tests, behind a front of its own."""
    with Server(behind=running_server) as front, ThreadPoolExecutor() as pool:
        front.fail(OUTAGE_SECONDS, lambda request: "POST" in request and "ocdbt" in request)
        yield front, pool.submit(job, "stormy", environment=front.environment)
        pool.shutdown()
        front.shutdown()


@pytest.fixture(scope="module")
def resumed(job, stormy):
    """A run whose first host was killed, and which new machines have finished."""
    folder = Path(ROOT, "killed")
    codes, _ = job(folder.name, fault=("kill", 17), faulty=0)
    assert codes[0] == -signal.SIGKILL
    assert codes[1] not in (0, 1)  # A launcher must try again.
    assert (folder / ".lease").exists()  # which host 0 must wait out, and host 1 with it
    assert (step := latest_step(folder)) in (8, 16)

    codes, outputs = job(folder.name)
    assert codes == [0, 0]
    assert f"Resuming from step {step}" in outputs[0]
    return folder


def test_eval_and_export_open_the_run_from_the_bucket(resumed, bucket, capsys):
    assert main(["eval", str(resumed), SETTINGS["data.eval_source"], "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == small.scores(resumed)
    expected = siglip_jax.load(resumed).embed_texts(["a red circle"])
    for format in ("hf", "onnx"):
        out = str(bucket / format)
        assert main(["export", str(resumed), "--format", format, "--out", out]) == 0
        exported = siglip_jax.load(out)
        np.testing.assert_allclose(exported.embed_texts(["a red circle"]), expected, atol=1e-5)


def test_a_new_machine_finds_the_compiled_step_and_passes_a_damaged_checkpoint(job, server):
    """On one host, since several that train on CPUs use no cache."""
    changes = {"compute.fsdp": 1, "steps": 4, "checkpoint_every": 2, "profile_steps": 1}
    fresh = {"JAX_COMPILATION_CACHE_DIR": None, "JAX_LOG_COMPILES": "1"}
    folder = Path(ROOT, "one host")
    assert job(folder.name, changes, hosts=1, environment=fresh)[0] == [0]
    assert list(folder.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    weights = read_run(folder)[1]

    for path in folder.glob("checkpoints/4/trainer/ocdbt.process_0/d/*"):
        path.unlink()
    codes, (output,) = job(folder.name, changes, hosts=1, environment=fresh)
    assert codes == [0]
    assert "going back to the checkpoint of step 2" in output
    assert "Persistent compilation cache hit for 'jit_train_step'" in output
    small.assert_same_weights(read_run(folder)[1], weights)


def test_an_outage_and_a_kill_cost_only_time(stormy, resumed):
    """Each run is the other's reference: one was never stopped, and one never saw an outage."""
    front, result = stormy
    codes, outputs = result.result()
    assert codes == [0, 0]
    for struck in (".tar", "ocdbt", ".lease"):
        assert any(struck in request for request in front.failed)
    assert "does not answer" in outputs[0]
    assert "Traceback" not in "".join(outputs)

    unstopped = Path(ROOT, "stormy")
    small.assert_same_weights(read_run(resumed)[1], read_run(unstopped)[1])
    assert small.rows(resumed) == small.rows(unstopped)
    assert small.scores(resumed) == small.scores(unstopped)
    for folder in (resumed, unstopped):
        assert [path.name for _, path in all_checkpoints(folder)] == ["16", "24"]
