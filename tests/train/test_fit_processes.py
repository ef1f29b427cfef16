"""A `fit` of a user's module in real processes: killed, and on two hosts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from siglip_jax.checkpoints.runs import latest_step
from tests.train import own, small

pytestmark = [pytest.mark.xdist_group("fit"), pytest.mark.usefixtures("two_devices")]


def process(*arguments, devices):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen([sys.executable, own.__file__, *map(str, arguments)], env=variables)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, two_devices):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, own.noisy_run(folder, compute={"fsdp": 2})


def test_a_killed_fit_resumes_bit_for_bit(unbroken, tmp_path):
    assert process(tmp_path, 5, devices=2).wait(300) == -signal.SIGKILL
    assert latest_step(tmp_path) in (2, 4)
    small.assert_same_weights(own.noisy_run(tmp_path, compute={"fsdp": 2}), unbroken[1])
    assert small.rows(tmp_path) == small.rows(unbroken[0])


def test_each_of_two_hosts_gets_the_whole_model_back(unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [process(tmp_path / "run", -1, address, host, devices=1) for host in range(2)]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (dict(np.load(tmp_path / f"run-{host}.npz")) for host in range(2))
    small.assert_same_weights(first, second)
    for name, expected in unbroken[1].items():
        np.testing.assert_allclose(first[name], expected, atol=1e-4, err_msg=name)
    assert small.scores(tmp_path / "run") == small.scores(unbroken[0])


def test_a_stored_run_of_a_module_resumes(unbroken, tmp_path):
    copy = shutil.copytree(Path(__file__).with_name("stored_module_run"), tmp_path / "run")
    assert latest_step(copy) == 4
    for name, array in own.noisy_run(copy, compute={"fsdp": 2}).items():
        np.testing.assert_allclose(array, unbroken[1][name], atol=1e-4, err_msg=name)
