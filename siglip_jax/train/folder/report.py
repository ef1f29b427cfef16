"""A run's report: one HTML file that needs no network and no scripts."""

from typing import Any

from siglip_jax.checkpoints.files import write_json
from siglip_jax.evaluation.evaluate import Evaluation
from siglip_jax.evaluation.scores import COUNTS, SCORES, by_source, caution
from siglip_jax.pages.charts import chart
from siglip_jax.pages.templates import write_page
from siglip_jax.storage import PathLike
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.hooks import bias_watch

# Metric: title, and a line on how to read it.
CHARTS = {
    "loss": ("Loss", "Per image, summed over the batch's texts."),
    "scale": ("Scale t", "Multiplies the cosine similarity."),
    "bias": ("Bias b", "σ(b) is the probability of a match at a cosine of 0."),
    "gradient_norm": ("Gradient norm", "Of all trained weights, before clipping."),
    "gradient_balance": (
        "Gradient balance",
        "1 when the gradients of matches and non-matches cancel.",
    ),
    "learning_rate": ("Learning rate", ""),
    "pairs_per_second": ("Pairs per second", ""),
    "eval/image_to_text_r1": ("Image → text R@1", "On the evaluation split."),
    "eval/text_to_image_r1": ("Text → image R@1", "On the evaluation split."),
}


def write_results(folder: RunFolder, evaluation: Evaluation) -> None:
    write_json(folder.scores, evaluation.scores)
    write_report(  # Last, since it marks the run as finished.
        folder.report,
        title=folder.path.resolve().name,
        config_yaml=folder.config.read_text(),
        metrics=folder.scored_rows(),
        evaluation=evaluation,
        before=folder.read_scores_before(),
    )


def write_report(
    path: PathLike,
    *,
    title: str,
    config_yaml: str,
    metrics: list[dict[str, Any]],
    evaluation: Evaluation | None,
    before: dict[str, Any] | None,
) -> None:
    """Write the report whole or not at all. `before` holds the scores before fine-tuning."""
    alarms = [row for row in metrics if "alarm/since" in row]
    marks = [row["alarm/since"] for row in alarms]
    terms = (
        {key: (key, "Before its weight.") for key in metrics[0] if key.endswith("_loss")}
        if metrics
        else {}
    )
    charts = [chart({"": metrics}, key, *labels, marks) for key, labels in (CHARTS | terms).items()]
    write_page(
        path,
        "train/folder/report.html.jinja",
        title=title,
        config_yaml=config_yaml,
        steps=max((row.get("step") or 0 for row in metrics), default=0),
        charts=[drawn for drawn in charts if drawn],
        alarms=[bias_watch.describe(row) for row in alarms],
        sources=by_source(evaluation.scores if evaluation else {}, before),
        caution=caution,
        samples=evaluation.samples if evaluation else None,
        score_names=SCORES,
        count_names=COUNTS,
    )
