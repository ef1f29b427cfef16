"""The real Triton server, called with tritonclient."""

import concurrent.futures
import http.client
import io
import json
import os
import re
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from scipy.special import expit
from tritonclient.utils import InferenceServerException

import siglip_jax
from siglip_jax.deploy.triton.background import running_server
from siglip_jax.deploy.triton.installation import prepare_server
from siglip_jax.errors import UserError
from tests.deploy.triton_samples import picture
from tests.docs.pages import ROOT, python_in, run_as_script
from tests.evaluation.fixtures import saved_model, siglip
from tests.processes import assert_ended

pytestmark = pytest.mark.xdist_group("triton")

VENV = ROOT / ".venv-triton"
OUTPUTS = ("image_embeddings", "text_embeddings", "logits", "probabilities")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model, and a repository that has been moved since it was written."""
    try:
        prepare_server(VENV)
    except UserError as error:
        (pytest.fail if os.environ.get("REQUIRE_TRITON") else pytest.skip)(str(error))
    folder = tmp_path_factory.mktemp("triton")
    siglip("export", saved_model(folder / "model"), "--format", "triton", "--out", folder / "new")
    (folder / "new").rename(folder / "repository")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return siglip_jax.load(folder / "repository/siglip/1/export")


@pytest.fixture(scope="module")
def server(folder):
    with running_server(folder / "repository", f"--venv={VENV}") as server:
        yield server
        processes = psutil.Process(server.pid).children(recursive=True)
    assert not [process for process in processes if process.is_running()]


@pytest.fixture
def client(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        yield client


def infer(client, parameters=None, outputs=None, **inputs):
    """A list is one row."""
    is_grpc = isinstance(client, tritonclient.grpc.InferenceServerClient)
    protocol = tritonclient.grpc if is_grpc else tritonclient.http
    arrays = {name: np.array(items, object, ndmin=2) for name, items in inputs.items()}
    tensors = [
        protocol.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    outputs = outputs and [protocol.InferRequestedOutput(name) for name in outputs]
    result = client.infer("siglip", tensors, outputs=outputs, parameters=parameters)
    return {name: result.as_numpy(name) for name in OUTPUTS}


def assert_as_library(answer, model, images, texts, row=0):
    logits = model.logits(images, texts)
    expected = (model.embed_images(images), model.embed_texts(texts), logits, expit(logits))
    for name, values in zip(OUTPUTS, expected, strict=True):
        if values.size:
            np.testing.assert_allclose(answer[name][row], values, atol=1e-5, err_msg=name)
        else:
            assert answer[name] is None


def fetch(address, path, body=None):
    connection = http.client.HTTPConnection(address)
    connection.request("POST" if body else "GET", path, body)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def counted(server, *names):
    _, page = fetch(server.metrics, "/metrics")
    return np.array([float(re.search(rf"^{name}{{.*}} (.+)", page, re.M)[1]) for name in names])


def workers(server):
    processes = psutil.Process(server.pid).children(recursive=True)
    return [each for each in processes if "siglip_jax.deploy.triton.worker" in each.cmdline()]


def test_sixteen_clients_get_the_librarys_values_beside_bad_requests(server, model, tmp_path):
    (path := tmp_path / "real.png").write_bytes(picture(0))
    Image.new("1", (16_000, 16_000)).save(enormous := io.BytesIO(), "PNG")
    faults = [
        ({"images": [picture(1), b"words"]}, r"images\[1\]: not an image"),
        ({"images": [bytes(path)]}, r"images\[0\]: not an image"),
        ({"images": [picture(2)[:200]]}, r"images\[0\]: truncated or damaged"),
        ({"images": [enormous.getvalue()]}, r"images\[0\]: image above 250,000,000 pixels"),
        ({"images": [b""]}, r"images\[0\]: empty image"),
        ({"images": [picture(3)] * 65}, "has 65 images; the limit is 64"),
        ({"texts": ["fine", b"caf\xe9"]}, r"texts\[1\]: not UTF-8"),
        ({"texts": ["long" * 2000]}, r"texts\[0\]: 8,000 bytes; the limit is 4,096"),
        ({"texts": ["many"] * 1025}, "has 1,025 texts; the limit is 1,024"),
        ({}, "no images and no texts"),
    ]
    clients, rounds = 16, 8

    def hold_back():
        """The tiny model is quicker than its clients. A real one lets a queue form."""
        for worker in workers(server):
            worker.suspend()
            threading.Timer(0.3, worker.resume).start()

    together = threading.Barrier(clients, hold_back, timeout=60)
    protocols = [(tritonclient.grpc, server.grpc), (tritonclient.http, server.http)]

    def call(number):
        protocol, address = protocols[number % 2]
        answered = []
        with protocol.InferenceServerClient(address) as client:
            for turn in range(rounds):
                seed = turn * clients + number
                images = [picture(10 * seed + n) for n in range(seed % 4)]
                texts = [f"{seed} 猫\0 {n}" for n in range(seed % 5)] + ["a photo"] * (not images)
                together.wait()
                if seed % 3:
                    answered.append((infer(client, images=images, texts=texts), images, texts))
                    continue
                inputs, message = faults[seed // 3 % len(faults)]
                with pytest.raises(InferenceServerException, match=message) as refusal:
                    infer(client, **{"images": [], "texts": []} | inputs)
                assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
        return answered

    (before,) = counted(server, "nv_inference_exec_count")
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        answered = [each for answers in pool.map(call, range(clients)) for each in answers]
    assert len(answered) == 85
    for answer, images, texts in answered:
        assert_as_library(answer, model, images, texts)
    (batches,) = counted(server, "nv_inference_exec_count") - before
    assert 0 < batches <= clients * rounds / 2


def test_each_instance_embeds_a_text_once(server, client, model):
    names = "siglip_texts_embedded", "siglip_text_cache_hits"
    before, texts = counted(server, *names), ["one", "two", "three", "one"]
    for _ in range(10):
        assert_as_library(infer(client, texts=texts), model, [], texts)
    embedded, hits = counted(server, *names) - before
    assert embedded in (3, 6)
    assert embedded + hits == 40


def test_rows_are_matched_separately(client, model):
    images, texts = [[picture(0), picture(1)], [picture(2), picture(3)]], [["a"], ["b"]]
    answer = infer(client, images=images, texts=texts)
    for row in range(2):
        assert_as_library(answer, model, images[row], texts[row], row)


def test_only_the_outputs_asked_for_come_back(client):
    answer = infer(client, outputs=["logits"], images=[picture(0)], texts=["a", "b"])
    assert {name: a.shape for name, a in answer.items() if a is not None} == {"logits": (1, 1, 2)}
    with pytest.raises(InferenceServerException, match="has no images, so no logits"):
        infer(client, outputs=["logits"], texts=["a"])


def test_parameters_arrive(server, client):
    assert infer(client, {"prompts": True}, texts=["a"])["text_embeddings"].shape == (1, 1, 16)
    with pytest.raises(InferenceServerException, match="prompts must be true or false"):
        infer(client, {"prompts": "yes"}, texts=["a"])
    texts = b'{"name": "texts", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}'
    body = b'{"parameters": {"place": "caf\xe9"}, "inputs": [%s]}' % texts
    status, reply = fetch(server.http, "/v2/models/siglip/infer", body)
    assert (status, json.loads(reply)["error"]) == (400, "the request's parameters are not UTF-8")


def test_the_examples_in_the_docs(server, folder, tmp_path, monkeypatch):
    model = siglip_jax.load(folder / "model")  # the source, in JAX
    page = ROOT / "docs/triton.md"
    monkeypatch.chdir(tmp_path)
    Path("cat.jpg").write_bytes(picture(5))
    code = python_in(page).replace("127.0.0.1:8001", server.grpc)
    names = run_as_script(code, tmp_path / "client.py")
    expected = expit(model.logits(["cat.jpg"], ["a photo of a cat", "a photo of a dog"]))
    np.testing.assert_allclose(names["probabilities"], expected, atol=1e-5)

    path, body = re.search(r"curl 127.0.0.1:8000(\S+) -d '(.*?)'", page.read_text(), re.S).groups()
    status, reply = fetch(server.http, path, body)
    assert status == 200
    (output,) = json.loads(reply)["outputs"]
    np.testing.assert_allclose(output["data"], model.embed_texts(["a cat"])[0], atol=1e-5)


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.pid).net_connections()
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    found = {f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in listening}
    assert found == {server.http, server.grpc, server.metrics}


def test_workers_that_have_died_are_replaced(server, client, model):
    killed = workers(server)
    assert len(killed) == 2
    for worker in killed:
        worker.kill()
    while any(each.status() != psutil.STATUS_ZOMBIE or each.num_threads() > 1 for each in killed):
        time.sleep(0.01)
    assert_as_library(infer(client, images=[picture(0)]), model, [picture(0)], [])


def test_a_newer_repository_stops_the_server_with_the_reason(folder, tmp_path):
    newer = shutil.copytree(folder / "repository", tmp_path / "newer")
    relay = newer / "siglip/1/relay.py"
    relay.write_text(re.sub(r"FORMAT_VERSION = \d+", "FORMAT_VERSION = 99", relay.read_text()))
    refused = pytest.raises(UserError, match=r"has format version 99.*upgrade")
    with refused, running_server(newer, f"--venv={VENV}"):
        pass


def test_a_killed_server_leaves_no_worker(folder):
    with running_server(folder / "repository", f"--venv={VENV}") as server:
        process = psutil.Process(server.pid)
        family = process.children(recursive=True)
        shared = [part.path for part in process.memory_maps() if "backend_shm" in part.path]
        process.kill()
        for path in shared:  # A killed Triton leaves them.
            os.unlink(path)
        assert_ended(family, seconds=20)
