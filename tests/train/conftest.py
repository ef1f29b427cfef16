import csv

import pytest

from siglip_jax.data.sources import open_source

collect_ignore = ["launch.py"]  # a program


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
