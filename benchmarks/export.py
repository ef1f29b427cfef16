"""How closely the exports follow their model, and their sizes.

    python benchmarks/export.py [--source SOURCE ...] [--pairs 300] [--exports DIR]

No picture or caption that the int8 export saw, in calibration or in its own check, is scored.
"""

import argparse
import sys

import numpy as np
from ready_exports import EMOJI, add_export_options, ready_exports
from tables import figure, header, row, targets

import siglip_jax
from siglip_jax.data.batches import batch_records
from siglip_jax.data.sources import open_source
from siglip_jax.deploy.agreement import MAX_FLOAT_DIFFERENCE, MIN_INT8_COSINE, closeness
from siglip_jax.deploy.calibration import RECORDS, split_samples
from siglip_jax.evaluation.ranking import match_ranks

FLOAT_PAIRS = 8  # rounding errors are alike on every input


def fresh_pairs(spec, source, calibration, count):
    """Pixels and captions, of which none repeats or is among the calibration's."""
    seen = set()
    for pixels, texts in split_samples(open_source(calibration), spec):
        seen |= {each.tobytes() for each in (*pixels, *spec.tokenizer(texts))}
    pairs = []
    sample = open_source(source).sample(count + RECORDS)
    for (record,), (pixels,), _ in batch_records(sample, spec.image, 1):
        keys = {pixels.tobytes(), spec.tokenizer(record.texts[:1]).tobytes()}
        if seen.isdisjoint(keys):
            pairs.append((pixels, record.texts[0]))
            seen |= keys
    chosen = np.random.default_rng(0).permutation(len(pairs))[:count]
    return np.stack([pairs[index][0] for index in chosen]), [pairs[index][1] for index in chosen]


def embed(model, pixels, texts):
    return model.embed_pixels(pixels), model.embed_texts(texts)


def recalls(images, texts):
    """R@1 in percent: from image to text, and from text to image."""
    diagonal = np.arange(len(images)).repeat(2).reshape(-1, 2)
    return np.array([100 * np.mean(ranks == 0) for ranks in match_ranks(images, texts, diagonal)])


def compare_int8(folder, samples, expected):
    """Prints a table. Returns the lowest mean cosine and the largest change in R@1."""
    header("Source", "Pairs", "Image cosine", "Text cosine", "R@1 image → text", "R@1 text → image")
    int8, cosines, changes = siglip_jax.load(folder), [], []
    for source, (pixels, texts) in samples.items():
        found = embed(int8, pixels, texts)
        towers = list(map(closeness, expected[source], found))
        before, after = recalls(*expected[source]), recalls(*found)
        row(
            f"`{source}`",
            len(texts),
            *(f"{tower.mean_cosine:.4f} ({tower.min_cosine:.4f})" for tower in towers),
            *(f"{old:.1f} → {new:.1f}" for old, new in zip(before, after, strict=True)),
        )
        cosines += [tower.mean_cosine for tower in towers]
        changes += [*np.abs(after - before).round(9)]
    return np.min(cosines), np.max(changes)


def float_difference(folder, sample, expected):
    found = embed(siglip_jax.load(folder), *(part[:FLOAT_PAIRS] for part in sample))
    return np.abs(np.subtract(found, [part[:FLOAT_PAIRS] for part in expected])).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_export_options(parser)
    parser.add_argument("--source", nargs="+", default=[EMOJI])
    parser.add_argument("--pairs", type=int, default=300, help="at most, from each source")
    args = parser.parse_args()

    with ready_exports(args) as folders:
        model = siglip_jax.load(args.model)
        samples = {s: fresh_pairs(model.spec, s, args.calibration, args.pairs) for s in args.source}
        expected = {source: embed(model, *sample) for source, sample in samples.items()}
        del model
        print(
            f"`{args.model}` in int8, calibrated on `{args.calibration}`: the mean (lowest) cosine "
            "to float32, and R@1 in percent, float32 → int8."
        )
        cosine, change = compare_int8(folders["onnx-int8"], samples, expected)

        header("Export", "MB", "Largest difference in an embedding")
        sizes, differences, first = {}, [], args.source[0]
        for kind, folder in folders.items():
            sizes[kind] = sum(file.stat().st_size for file in folder.iterdir())
            if is_float := "int8" not in kind:
                differences.append(float_difference(folder, samples[first], expected[first]))
            row(kind, figure(sizes[kind] / 1e6), f"{differences[-1]:.1e}" if is_float else "")
    return targets(
        ("Float exports: largest difference", np.max(differences), "≤", MAX_FLOAT_DIFFERENCE),
        ("int8: lowest mean cosine, in %", 100 * cosine, "≥", 100 * MIN_INT8_COSINE),
        ("int8: largest change in R@1, in points", change, "≤", 1),
        ("int8: times smaller than float32", sizes["onnx"] / sizes["onnx-int8"], "≥", 3),
    )


if __name__ == "__main__":
    sys.exit(main())
