import csv
import functools

import jax
import pytest

from siglip_jax.data.sources import open_source
from siglip_jax.sharding import training_mesh

collect_ignore = ["launch.py", "rows_tower.py"]  # a program, and a file that a config names


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A CSV of 61 scenes, so that epochs end inside batches. One picture is corrupt."""
    folder = tmp_path_factory.mktemp("pairs")
    with open(folder / "pairs.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "caption"])
        for record in open_source("scenes").take(range(61)):
            content = b"not a picture" if record.index == 7 else record.read()
            (folder / f"{record.index}.bmp").write_bytes(content)
            writer.writerow([f"{record.index}.bmp", record.texts[0]])
    return str(folder / "pairs.csv")


@pytest.fixture(scope="module")
def two_devices():
    """For runs in this process. Eight cost far more."""
    with pytest.MonkeyPatch.context() as patch:
        two = functools.partial(training_mesh, devices=jax.devices()[:2])
        patch.setattr("siglip_jax.train.launch.training_mesh", two)
        patch.setattr(jax, "device_count", lambda: 2)
        yield
