"""How often `siglip drift check` raises an alarm, on real pairs that have and have not changed.

    python examples/prepare_emoji.py && python examples/prepare_fashion_mnist.py
    python benchmarks/drift.py [--model NAME] [--trials 100] [--cache DIR]

Both sources are embedded once. Each trial splits the first at random into a reference and new
pairs, changes the new ones, and compares them as the command does.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np
import xxhash
from tables import header, row, targets

import siglip_jax
from siglip_jax.data.sources import open_source
from siglip_jax.deploy.drift.sample import Sample, sample_source
from siglip_jax.deploy.drift.signals import SIGNALS, compare

SAME_RECORDS, OTHER_RECORDS = 700, 200
REFERENCE = 400
SAME, SHUFFLED, FOREIGN = "Nothing", "20% of captions shuffled", "Another domain"


def embedded(model, source, records, cache):
    key = xxhash.xxh64_hexdigest(f"{model.fingerprint} {source} {records}".encode())
    file = cache and cache / f"{key}.npz"
    if file and file.exists():
        return Sample(**np.load(file))
    sample = sample_source(model, open_source(source), records).sample
    if file:
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, **vars(sample))
    return sample


def shuffled(sample, share):
    """The first `share` of the pairs pass their captions on."""
    order, count = np.arange(len(sample)), round(share * len(sample))
    order[:count] = np.roll(order[:count], 1)
    return dataclasses.replace(sample[order], images=sample.images)


def mixed(sample, other, share):
    count = round(share * len(sample))
    return other[:count] + sample[count:]


CHANGES = {
    SAME: lambda new, other: new,
    "5% of captions shuffled": lambda new, other: shuffled(new, 0.05),
    SHUFFLED: lambda new, other: shuffled(new, 0.2),
    "10% from another domain": lambda new, other: mixed(new, other, 0.1),
    FOREIGN: lambda new, other: mixed(new, other, 1),
}


def alarms(model, same, other, change, size, trials):
    """For each trial, the signals that fired."""
    for trial in range(trials):
        rng = np.random.default_rng([size, trial])
        own, foreign = same[rng.permutation(len(same))], other[rng.permutation(len(other))]
        new = CHANGES[change](own[REFERENCE : REFERENCE + size], foreign)
        yield compare(own[:REFERENCE], new, model.scale, model.bias).fired


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--source", default="datasets/emoji/pairs.csv")
    parser.add_argument("--other", default="datasets/fashion_mnist:test")
    parser.add_argument("--trials", type=int, default=100, help="a fifth as many for a change")
    parser.add_argument("--cache", type=Path, help="a folder to keep the embeddings in")
    args = parser.parse_args()

    model = siglip_jax.load(args.model)
    same = embedded(model, args.source, SAME_RECORDS, args.cache)
    other = embedded(model, args.other, OTHER_RECORDS, args.cache)
    print(
        f"`{args.model}`. Each trial draws a reference of {REFERENCE} pairs, and other new pairs, "
        f"from {len(same)} of `{args.source}`. The other domain is {len(other)} pairs of "
        f"`{args.other}`. The last columns count each signal's alarms."
    )
    header("Changed", "New pairs", "Alarms", *(f"`{name}`" for name in SIGNALS))
    rates = {}
    for size in (200, 50):
        for change in CHANGES:
            trials = args.trials if change == SAME else max(1, args.trials // 5)
            fired = list(alarms(model, same, other, change, size, trials))
            count = sum(map(bool, fired))
            rates[change, size] = 100 * count / trials
            each = (sum(name in names for names in fired) for name in SIGNALS)
            row(change, size, f"{count} of {trials}", *each)
    return targets(
        ("Alarms on 200 pairs of the same data, %", rates[SAME, 200], "≤", 5),
        ("Alarms on 50 pairs of the same data, %", rates[SAME, 50], "≤", 5),
        ("Alarms on 200 pairs with 20% shuffled, %", rates[SHUFFLED, 200], "≥", 100),
        ("Alarms on 200 pairs of another domain, %", rates[FOREIGN, 200], "≥", 100),
    )


if __name__ == "__main__":
    sys.exit(main())
