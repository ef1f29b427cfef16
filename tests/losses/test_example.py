import runpy
from pathlib import Path


def test_the_example_loop_learns(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/own_training_loop.py", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 5
