"""Read a source as training would, and sum up what is in it."""

import collections
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

from siglip_jax.data.batches import batch_records
from siglip_jax.data.images import ImageSpec
from siglip_jax.data.records import Record, Source
from siglip_jax.data.skips import SkipLog
from siglip_jax.data.tokenizer import Tokenizer

EXAMPLES = 5
SAMPLE = 120  # pictures for a contact sheet
SHOWN_CHARACTERS = 1000  # of a caption


def reading_of(source: Source) -> dict[str, Any]:
    """What `Source.describe` says, for scripts."""
    return {
        "layout": source.layout,
        "split": source.split,
        "splits": list(source.splits),
        "test_split": source.test_split,
        "ignored": list(source.ignored),
    }


def check_records(
    records: Iterable[Record],
    class_names: tuple[str, ...] | None,
    tokenizer: Tokenizer,
    advance: Callable[[int], None],
) -> tuple[dict[str, Any], list[Record]]:
    """What `siglip data --json` prints, and an even sample of the usable records.

    It decodes every picture. A class record counts as one pair, with its first template.
    """
    skipped, pictures = SkipLog(), set[int]()
    captions, labels = collections.Counter[str](), collections.Counter[int | None]()
    negatives = collections.Counter[str]()
    examples: list[dict[str, str]] = []
    sample: list[Record] = []
    rng, usable = random.Random(0), 0
    for batch in batch_records(records, ImageSpec(1), 256, skipped):
        advance(len(batch.records))
        pictures.update(batch.image_ids.tolist())
        for record in batch.records:
            texts = record.texts[:1] if class_names else record.texts
            captions.update(texts)
            labels[record.label] += 1
            negatives["captions"] += len(record.negatives)
            negatives["records"] += bool(record.negatives)
            negatives["same_as_caption"] += sum(text in record.texts for text in record.negatives)
            examples += [
                {"image": record.name, "text": t[:SHOWN_CHARACTERS]}
                for t in texts[: EXAMPLES - len(examples)]
            ]
            usable += 1
            if len(sample) < SAMPLE:
                sample.append(record)
            elif (place := rng.randrange(usable)) < SAMPLE:  # reservoir sampling
                sample[place] = record
    truncated = list(itertools.compress(captions, tokenizer.truncated(list(captions))))
    classes = dict.fromkeys(class_names or (), 0)
    for label, name in enumerate(class_names or ()):
        classes[name] += labels[label]  # Two classes may share a name.
    summary = {
        "pairs": captions.total(),
        "pictures": len(pictures),
        "captions": len(captions),
        "classes": classes,
        "skipped": skipped.count,
        "skipped_by_reason": dict(skipped.reasons.most_common()),
        "skipped_records": [{"image": name, "reason": reason} for name, reason in skipped.entries],
        "repeated_captions": captions.total() - len(captions),
        "most_repeated": [
            {"text": text[:SHOWN_CHARACTERS], "count": count}
            for text, count in captions.most_common(EXAMPLES)
            if count > 1
        ],
        "text_length": tokenizer.length,
        "truncated_captions": sum(captions[text] for text in truncated),
        "truncated_examples": [text[:SHOWN_CHARACTERS] for text in truncated[:EXAMPLES]],
        "examples": examples,
    }
    if negatives["captions"]:
        summary["negatives"] = {**negatives, "records_without": usable - negatives["records"]}
    sample = [
        dataclasses.replace(record, texts=tuple(text[:SHOWN_CHARACTERS] for text in record.texts))
        for record in sorted(sample, key=lambda record: record.index)
    ]
    return summary, sample
