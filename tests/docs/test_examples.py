"""Every Python block of the manual runs: top to bottom, as one script for each page.

A page may take for granted the files that `workspace` makes, and any `google/siglip...` model.
"""

import io
import re
import shutil

import pytest
from PIL import Image

from siglip_jax.data.sources import open_source
from tests.docs.pages import PAGES, ROOT, python_in, run_as_script
from tests.evaluation.fixtures import siglip, write_table

TRAINED_RUN = ROOT / "tests/checkpoints/stored_runs/version-4"
NEEDS_SERVER = ROOT / "docs/triton.md"  # tests/deploy/test_triton_server.py runs it
WITH_EXAMPLES = [page for page in PAGES if python_in(page) and page != NEEDS_SERVER]

pytestmark = pytest.mark.xdist_group("docs")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copytree(TRAINED_RUN, folder / "runs/mine")
    (folder / "photos").mkdir()
    rows = []
    for record in open_source("scenes").take(range(64)):
        rows.append((f"photos/{record.index}.jpg", record.texts[0]))
        Image.open(io.BytesIO(record.read())).save(folder / rows[-1][0])
    write_table(folder / "pairs.csv", rows)
    for name, (picture, _) in zip(("cat.jpg", "dog.jpg"), rows, strict=False):
        shutil.copy(folder / picture, folder / name)
    siglip("embed", folder / "runs/mine", folder / "photos", "--out", folder / "photos.index")
    return folder


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, workspace, tmp_path, monkeypatch):
    code = python_in(page)
    shutil.copytree(workspace, tmp_path, dirs_exist_ok=True)
    for hub_name in set(re.findall(r"google/siglip[\w-]*", code)):  # A folder goes before the Hub.
        shutil.copytree(TRAINED_RUN, tmp_path / hub_name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # for a misspelt path
    monkeypatch.chdir(tmp_path)
    run_as_script(code, tmp_path / f"{page.name}.py")


def test_blocks_share_their_names_and_fail_at_the_pages_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```sh\nls -l\n```\n- Then:\n  ```python\n  1 / x\n  ```"
    )
    with pytest.raises(ZeroDivisionError) as raised:
        run_as_script(python_in(page), tmp_path / "page.py")
    assert raised.traceback[-1].frame.raw.f_lineno == 9
