"""`pip install --no-deps .` gives working losses where there is nothing but JAX."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement


def link_with_requirements(name, site):
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, site)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a Python that sees the standard library, JAX, what JAX requires, and our wheel."""
    site = tmp_path_factory.mktemp("site")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    install += ["--no-build-isolation"] if importlib.util.find_spec("hatchling") else []
    subprocess.run([*install, "--target", site, Path(__file__).parents[2]], check=True)
    link_with_requirements("jax", site)

    def run(*arguments):
        # -S hides this environment's packages, and -m or -c looks in the working folder.
        command = [sys.executable, "-S", "-E", *arguments]
        return subprocess.run(command, cwd=site, capture_output=True, text=True)

    return run


def test_a_loss_and_its_gradient_with_only_jax(python):
    program = """
import importlib.util, sys, jax, numpy as np
from siglip_jax.losses import sigmoid_loss

assert not importlib.util.find_spec("flax") and "jax.experimental.pallas" not in sys.modules
print(*jax.jit(jax.value_and_grad(sigmoid_loss, 3))(np.eye(4), np.eye(4), 0.0, 0.0))
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr
    assert list(map(float, result.stdout.split())) == pytest.approx([4 * 0.693147, 1.0])


def test_all_else_says_what_to_install(python):
    command = python("-m", "siglip_jax", "train", "quickstart")
    (line,) = command.stderr.splitlines()
    assert command.returncode == 1
    assert line.endswith("without --no-deps")
    library = python("-c", "import siglip_jax; siglip_jax.load")
    assert library.stderr.splitlines()[-1].endswith("without --no-deps")
