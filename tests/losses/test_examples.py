import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["own_training_loop", "video_text"])
def test_the_example_learns(name, capsys):
    runpy.run_path(f"{Path(__file__).parents[2]}/examples/{name}.py", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 3
