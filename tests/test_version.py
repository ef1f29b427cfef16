import subprocess
import sys
import tomllib
from pathlib import Path


def test_the_version_is_printed_without_importing_jax():
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    command = [sys.executable, "-X", "importtime", "-m", "siglip_jax", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"siglip {project['project']['version']}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "siglip_jax.cli.main" in imported
    assert not imported & {"jax", "numpy"}
