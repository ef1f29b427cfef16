"""A comparison in words and figures, for the terminal, for JSON and for the report."""

from typing import Any

import numpy as np

from siglip_jax.deploy.drift.reference import Reference
from siglip_jax.deploy.drift.sample import SampledSource
from siglip_jax.deploy.drift.signals import SIGNALS, Comparison, Signal

WORST = 10
HEADINGS = ("Signal", "Reference", "New", "Change", "Limit")
# Signal: its title, its format, and what a fall and a rise suggest.
WORDS = {
    "bias": (
        "Balancing bias",
        ".2f",
        "A batch draws more probability than before: the model sees more false matches.",
        "A batch draws less probability than before, or its captions repeat more often.",
    ),
    "match_score": (
        "Match score",
        ".2f",
        "Pictures fit their own captions less well.",
        "Pictures fit their own captions better, as training data or easier pairs do.",
    ),
    "match_rank": (
        "Match rank",
        ".1%",
        "Pictures are easier to pair with their own captions.",
        "Other captions beat a picture's own more often.",
    ),
    "image_shift": ("Image shift", ".3f", "", "The pictures are of another kind, or another mix."),
    "text_shift": ("Text shift", ".3f", "", "The captions are of another kind, or another mix."),
}


def findings(reference: Reference, new: SampledSource, comparison: Comparison) -> dict[str, Any]:
    """What `siglip drift check --json` prints."""
    _, scores = comparison.signals["match_score"].values
    return {
        "drift": bool(comparison.fired),
        "fired": comparison.fired,
        "verdict": _verdict(comparison),
        "reference_pairs": len(reference.sample),
        "pairs": len(new.sample),
        "repeats": new.repeats,
        "skipped": new.skipped.count,
        "batch_size": comparison.batch_size,
        "level": comparison.level,
        "signals": {name: _figures(name, comparison.signals.get(name)) for name in SIGNALS},
        "worst_pairs": [
            {"name": new.pairs[row][0], "text": new.pairs[row][1], "score": float(scores[row])}
            for row in np.argsort(scores, kind="stable")[:WORST]
        ],
    }


def table_cells(name: str, figures: dict[str, Any] | None) -> list[str]:
    """One signal under `HEADINGS`."""
    title, style, *_ = WORDS[name]
    values = [(figures or {}).get(heading.lower()) for heading in HEADINGS[1:]]
    return [title, *("–" if value is None else format(value, style) for value in values)]


def _figures(name: str, signal: Signal | None) -> dict[str, Any] | None:
    if signal is None:
        return None
    reference, new = [float(side.mean()) for side in signal.values] or (None, None)
    return {
        "reference": reference,
        "new": new,
        "change": signal.change,
        "limit": signal.limit,
        "p_value": signal.p_value,
        "fired": signal.fired,
        "suggests": WORDS[name][2 + (signal.change > 0)] if signal.fired else None,
    }


def _verdict(comparison: Comparison) -> str:
    fired, signals = set(comparison.fired), comparison.signals
    moved = [kind for kind in ("image", "text") if f"{kind}_shift" in fired]
    if not fired:
        return "No drift: every change is within its limit."
    if moved:
        what = " and the ".join({"image": "pictures", "text": "captions"}[kind] for kind in moved)
        return f"Drift: the {what} have changed. If that is meant, train on the new pairs."
    if "match_rank" in fired and signals["match_rank"].change > 0:
        return "Drift: pictures and captions look as before, but some seem to be mispaired."
    return "Drift: pictures and captions look as before, but the model scores them differently."
