"""An ablation's `results.csv`, `report.html`, and each of its charts in `plots/`."""

import statistics

from siglip_jax.ablation.config import Ablation
from siglip_jax.ablation.results import Result, by_variant, to_csv
from siglip_jax.pages.charts import chart
from siglip_jax.pages.templates import render_page, write_page
from siglip_jax.storage import Path
from siglip_jax.storage.ownership import FileKind, check_replaceable, page_mark
from siglip_jax.storage.writing import write_output
from siglip_jax.train.folder.report import CHARTS

MARK = page_mark("ablation report")
UNMARKED = '<h2>Results</h2>\n<div class="card" style="overflow-x: auto">'  # in older reports
REPORT = FileKind("an ablation's report", [MARK, UNMARKED])
RESULTS = FileKind("an ablation's table", ["variant,seed,status"])

# Figure: heading, factor and format.
COLUMNS = {
    "image_to_text_r1": ("Image → text R@1, %", 100, ".1f"),
    "text_to_image_r1": ("Text → image R@1, %", 100, ".1f"),
    "first_loss": ("First loss", 1, ".2f"),
    "early_gradient_norm": ("Early gradient norm", 1, ".1f"),
    "scale": ("Last t", 1, ".1f"),
    "bias": ("Last b", 1, ".2f"),
    "step_ms": ("Step, ms", 1, ".0f"),
    "memory_mib": ("Memory, MiB", 1, ".0f"),
}
CURVES = {
    **{key: CHARTS[key] for key in ("eval/image_to_text_r1", "eval/text_to_image_r1", "loss")},
    "positive_gradient": ("Gradient sum of the matches", "Without its sign."),
    "negative_gradient": ("Gradient sum of the other pairs", ""),
    **{key: CHARTS[key] for key in ("gradient_norm", "scale", "bias")},
}


def summary(results: list[Result]) -> list[list[str]]:
    """A table with its headings: mean ± standard deviation over seeds, for each variant."""
    table = [["Variant", "Seeds", *(heading for heading, *_ in COLUMNS.values())]]
    for variant, runs in by_variant(results).items():
        seeds = f"{sum(bool(run.rows) for run in runs)}/{len(runs)}"
        table.append([variant, seeds, *(_cell(runs, figure) for figure in COLUMNS)])
    return table


def _cell(runs: list[Result], figure: str) -> str:
    """Over the seeds that finished. The spread is the sample standard deviation."""
    _, factor, style = COLUMNS[figure]
    values = [run.figures[figure] for run in runs if figure in run.figures]
    if not values:
        return "–"
    mean = f"{factor * statistics.fmean(values):{style}}"
    return f"{mean} ± {factor * statistics.stdev(values):{style}}" if len(values) > 1 else mean


def cautions(results: list[Result]) -> list[str]:
    """Why some of the table's scores may flatter, and whose."""
    variants: dict[str, dict[str, None]] = {}
    for result in results:
        if result.caution:
            variants.setdefault(result.caution, {})[result.variant] = None
    return [f"{'; '.join(names)}: {caution}" for caution, names in variants.items()]


def check_report_paths(workdir: Path) -> None:
    check_replaceable(workdir / "results.csv", RESULTS)
    check_replaceable(workdir / "report.html", REPORT)


def write_report(ablation: Ablation, results: list[Result], workdir: Path) -> None:
    curves = {
        variant: [
            row | {"positive_gradient": abs(row.get("positive_gradient") or 0) or None}
            for run in runs
            for row in run.rows
        ]
        for variant, runs in by_variant(results).items()
    }
    charts = {
        key: drawn for key, labels in CURVES.items() if (drawn := chart(curves, key, *labels))
    }
    (workdir / "plots").mkdir(exist_ok=True)
    for key, drawn in charts.items():
        path = workdir / "plots" / f"{key.removeprefix('eval/')}.svg"
        write_page(path, "pages/chart.svg.jinja", chart=drawn, alone=True)
    write_output(workdir / "results.csv", RESULTS, to_csv(results).encode())
    page = render_page(
        "ablation/report.html.jinja",
        mark=MARK,
        title=ablation.title,
        table=summary(results),
        cautions=cautions(results),
        charts=charts.values(),
        unfinished=[result for result in results if not result.rows],
    )
    write_output(workdir / "report.html", REPORT, page)
