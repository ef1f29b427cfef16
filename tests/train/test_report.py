import json
import math
import re
from html.parser import HTMLParser

import pytest

from siglip_jax.data.skips import SkipLog
from siglip_jax.data.sources import open_source
from siglip_jax.evaluation.evaluate import Evaluation, evaluate
from siglip_jax.pages.charts import BOTTOM, LEFT, RIGHT, TOP, chart
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.folder.report import write_results
from tests.evaluation.fixtures import tiny_model, write_picture, write_table

HOSTILE = '<script>alert("x")</script>'
FILES = ["config.yaml", "eval.json", "metrics.jsonl", "report.html"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.source = path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def report(path, metrics, evaluation=None, config_yaml="", before=None):
    path.mkdir(exist_ok=True)
    folder = RunFolder(path)
    folder.config.write_text(config_yaml)
    folder.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in metrics))
    if before:
        folder.scores_before.write_text(json.dumps(before))
    write_results(folder, evaluation or Evaluation({}, None, SkipLog()))
    return Page(folder.report)


def test_it_is_complete_self_contained_and_keeps_text_as_text(tmp_path):
    rows = [(write_picture(tmp_path / f"{n}.png", n), f"{n} {HOSTILE}") for n in range(4)]
    evaluation = evaluate(tiny_model(), open_source(write_table(tmp_path / "pairs.csv", rows)))
    keys = ("step", "loss", "scale", "bias", "gradient_norm", "gradient_balance")
    page = report(
        tmp_path / "<script>",  # Its name is the title.
        config_yaml=f"source: {HOSTILE}",
        metrics=[dict.fromkeys(keys, step) for step in (1, 2)],
        evaluation=evaluation,
        before={"image_to_text_r5": 0.25},
    )
    assert len(page.all("svg")) == 5 + 2  # The final scores give the two charts of R@1.
    assert re.search(r"Image → text R@5\s*25\.0%\s*100\.0%\s*\+75\.0", page.text)
    assert f"source: {HOSTILE}" in page.text
    assert f"0 {HOSTILE}" in page.text
    assert not page.all("script")
    assert {image["src"][:11] for image in page.all("img")} == {"data:image/"}
    assert not re.search(r"href|url\(|https?:", page.source)


@pytest.mark.parametrize(
    ("metrics", "charts"),
    [
        ([], 0),
        ([{"step": 0, "loss": 0.0}], 1),
        ([{"step": 1, "loss": None, "bias": math.nan}, {"step": 2, "scale": math.inf}], 0),
        ([{"step": 1, "bias": -10}, {"step": 2, "bias": None}, {"step": 3, "bias": -10}], 1),
    ],
)
def test_sparse_metrics(tmp_path, metrics, charts):
    page = report(tmp_path, metrics=metrics)
    assert len(page.all("svg")) == charts
    assert not re.search(r"\b(nan|inf|None)\b", page.source)
    assert sorted(path.name for path in tmp_path.iterdir()) == FILES


def test_a_long_run_stays_small_and_shows_a_single_spike(tmp_path):
    metrics = [{"step": step, "loss": 50 if step == 54_321 else 1} for step in range(100_000)]
    page = report(tmp_path, metrics=metrics)
    assert len(page.source) < 50_000
    heights = [float(point.split(",")[1]) for point in page.all("polygon")[0]["points"].split()]
    assert max(heights) - min(heights) > 0.8 * (BOTTOM - TOP)


@pytest.mark.parametrize("values", [(10, 20, 30), (1, 100, 10_000)])
def test_points_lie_at_the_ticks_of_their_values(values):
    metrics = [{"step": 50 * at, "loss": value} for at, value in enumerate(values)]
    drawn = chart({"": metrics}, "loss", "", "")
    heights = {value: y for y, value in drawn.y_ticks}
    assert drawn.series[0].line == [
        (x, heights[value])
        for x, value in zip((LEFT, (LEFT + RIGHT) / 2, RIGHT), values, strict=True)
    ]
