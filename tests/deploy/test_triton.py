"""The repository and its worker, without a server."""

import concurrent.futures
import json
import multiprocessing
import sys
from unittest import mock

import numpy as np
import pytest

import siglip_jax
from siglip_jax.deploy.triton import export_triton, relay, worker
from siglip_jax.deploy.triton.installation import server_command
from siglip_jax.deploy.triton.service import Service
from siglip_jax.deploy.triton.settings import Settings
from siglip_jax.deploy.triton.text_cache import TextCache
from siglip_jax.errors import UserError
from tests.deploy.triton_samples import picture
from tests.evaluation.fixtures import saved_model, siglip

pytestmark = pytest.mark.xdist_group("triton")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("triton") / "model")


@pytest.fixture(scope="module")
def version(source):
    options = ["--format", "triton", "--instances", 3, "--batch-size", 5]
    siglip("export", source, *options, "--out", source.parent / "repository")
    return source.parent / "repository/siglip/1"


@pytest.fixture
def model(version):
    return siglip_jax.load(version / "export")


def request(parameters=None, **inputs):
    tensors = {name: np.array([items], object) for name, items in inputs.items()}
    return relay.Request(tensors, [], parameters or {})


def triton_args(kind="CPU", **parameters):
    config = {
        "instance_group": [{"count": 1, "gpus": []}],
        "parameters": {name: {"string_value": value} for name, value in parameters.items()},
    }
    return {"model_config": json.dumps(config), "model_instance_kind": kind}


def test_options_reach_the_config(version):
    config = (version.parent / "config.pbtxt").read_text()
    assert "max_batch_size: 5" in config
    assert "kind: KIND_CPU count: 3" in config


def test_a_gpu_repository_holds_stablehlo(source, tmp_path):
    export_triton(source, tmp_path / "out", gpu=True)  # whose check runs a worker, on the CPU
    assert "kind: KIND_GPU" in (tmp_path / "out/siglip/config.pbtxt").read_text()
    assert (tmp_path / "out/siglip/1/export/image.stablehlo").exists()


def test_a_wrong_answer_leaves_no_folder(source, tmp_path, monkeypatch):
    def swapped(line, receive=relay.receive_answers):
        (answer,), counts = receive(line)
        return [{name: rows[:, ::-1] for name, rows in answer.items()}], counts

    monkeypatch.setattr(relay, "receive_answers", swapped)
    with pytest.raises(UserError, match=r"failed its check.*embeddings differ by"):
        export_triton(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_batch_makes_one_call_of_each_tower_and_spares_the_good_requests(model):
    images = [picture(seed) for seed in range(3)]
    requests = [
        request(images=[images[0], b"junk"], texts=[b"lost"]),
        request(images=images[:1], texts=[b"a", b"b"]),
        request(images=[images[0] + bytes(10_000)]),
        request(images=images[1:]),
        request(texts=[b"b", b"c"]),
    ]
    watched = mock.Mock(wraps=model, scale=model.scale, bias=model.bias)
    watched.spec = model.spec
    answers, counts = Service(watched, Settings(max_image_bytes=10_000), 2).answer(requests)

    assert answers[0].startswith("images[1]: not an image")
    assert answers[2].endswith("bytes; the limit is 10,000")
    for found, expected in [
        (answers[1]["logits"], model.logits(images[:1], ["a", "b"])),
        (answers[3]["image_embeddings"], model.embed_images(images[1:])),
        (answers[4]["text_embeddings"], model.embed_texts(["b", "c"])),
    ]:
        np.testing.assert_allclose(found[0], expected, atol=1e-5)
    assert watched.embed_pixels.call_count == watched.embed_texts.call_count == 1
    assert list(counts.values()) == [3, 3, 1]


def test_prompts_and_captions_are_cached_apart(model):
    model.spec.tokenizer.strips_prompts = True
    requests = [request({"prompts": prompts}, texts=[b"a photo!"]) for prompts in (False, True)]
    answers, _ = Service(model, Settings(), 1).answer(requests)
    found = [answer["text_embeddings"][0, 0] for answer in answers]
    np.testing.assert_allclose(found, model.embed_texts(["a photo!", "a photo"]), atol=1e-5)
    assert not np.allclose(*found, atol=1e-3)


def test_the_cache_forgets_the_least_recently_used(model):
    cache = TextCache(model, 2)
    for letters, expected in [("ab", 2), ("a", 0), ("c", 1), ("a", 0), ("b", 1), ("wxyzw", 4)]:
        rows, computed = cache.embed([(letter, False) for letter in letters])
        assert computed == expected
        np.testing.assert_allclose(rows, model.embed_texts(list(letters)), atol=1e-5)


def test_version_1_messages_are_understood(version, model):
    """Repositories hold their own relay.py, so these bytes must work in every release."""
    ours, theirs = multiprocessing.Pipe()
    greeting = {"format_version": 1, "folder": str(version), "args": triton_args(max_texts="2")}
    with mock.patch.dict("os.environ"), concurrent.futures.ThreadPoolExecutor() as pool, ours:
        pool.submit(worker.serve, theirs)
        ours.send_bytes(json.dumps(greeting).encode())
        assert "siglip_text_cache_hits" in json.loads(ours.recv_bytes())["counters"]
        ours.send_bytes(
            b'[{"inputs": {"texts": [1, 3]}, "outputs": [], "parameters": {}}, {"inputs": '
            b'{"images": [1, 1], "texts": [1, 2]}, "outputs": ["logits"], "parameters": {}}]'
        )
        for blob in (b"x", b"y", b"z", picture(0), b"a", b"b"):
            ours.send_bytes(blob)
        answers = json.loads(ours.recv_bytes())["answers"]
        logits = np.frombuffer(ours.recv_bytes(), "<f4")
    assert answers == ["the request has 3 texts; the limit is 2", {"logits": [1, 1, 2]}]
    np.testing.assert_allclose(logits, model.logits([picture(0)], ["a", "b"])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (triton_args(max_imgs="3"), "max_imgs is not one of max_images"),
        (triton_args(threads="-1"), "threads is '-1', not a whole number"),
        (triton_args("GPU"), "export it again with --gpu"),
    ],
)
def test_a_mistaken_config_is_named(version, args, message):
    with pytest.raises(RuntimeError, match=message):
        relay.Worker(version, args, sys.executable)


@pytest.mark.parametrize("python", ["false", "/no/such/python"])
def test_a_python_that_cannot_serve_is_named(version, python):
    with pytest.raises(RuntimeError, match=f"{python} could not start.*SIGLIP_PYTHON"):
        relay.Worker(version, triton_args(), python)


def test_instances_share_the_cores():
    def threads(cores, *groups):
        groups = [{"count": count, "gpus": gpus} for count, gpus in groups]
        return worker.threads_each({"instance_group": groups}, cores)

    assert threads(16, (3, [])) == 5
    assert threads(16, (2, [0, 1]), (4, [])) == 2
    assert threads(1, (2, [])) == 1


def test_gpus_are_numbered_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert worker.gpu_environment(1)["CUDA_VISIBLE_DEVICES"] == "6"


def test_what_the_server_lacks_is_named(version, tmp_path):
    with pytest.raises(UserError, match="is no model repository"):
        server_command(tmp_path, version, "127.0.0.1", {})
    with pytest.raises(UserError, match=r"holds no Triton server.*pip install nvidia-pytriton"):
        server_command(tmp_path, version.parents[1], "127.0.0.1", {})
