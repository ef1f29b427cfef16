"""A run's report: one HTML file that needs no network and no scripts."""

from siglip_jax.checkpoints.files import write_json
from siglip_jax.evaluation.evaluate import Evaluation
from siglip_jax.evaluation.scores import COUNTS, SCORES, by_source, caution
from siglip_jax.pages.charts import chart
from siglip_jax.pages.templates import write_page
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
    """The report comes last, and whole or not at all, since it marks the run as finished."""
    write_json(folder.scores, evaluation.scores)
    rows = folder.scored_rows()
    alarms = [row for row in rows if "alarm/since" in row]
    marks = [row["alarm/since"] for row in alarms]
    terms = {key: (key, "Before its weight.") for key in rows[0] if key.endswith("_loss")}
    labels = CHARTS | terms
    charts = [chart({"": rows}, key, title, note, marks) for key, (title, note) in labels.items()]
    write_page(
        folder.report,
        "train/folder/report.html.jinja",
        title=folder.path.resolve().name,
        config_yaml=folder.config.read_text(),
        steps=max(row.get("step") or 0 for row in rows),
        charts=[drawn for drawn in charts if drawn],
        alarms=[bias_watch.describe(row) for row in alarms],
        sources=by_source(evaluation.scores, folder.read_scores_before()),
        caution=caution,
        samples=evaluation.samples,
        score_names=SCORES,
        count_names=COUNTS,
    )
