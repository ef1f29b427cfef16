"""A column of hard-negative captions."""

import collections
import contextlib
import csv
import json

import numpy as np
import pytest

from siglip_jax.cli.main import main
from siglip_jax.data.config import DataConfig, SourceOptions
from siglip_jax.data.pipeline import training_batches
from siglip_jax.data.sources import (
    fingerprint,
    open_run_sources,
    open_source,
    open_splits,
    sample_texts,
)
from siglip_jax.errors import UserError
from tests.data import corpus
from tests.data.corpus import TOKENIZER, joined, make_pairs, stored, train
from tests.data.written_tables import table

CELLS = [[], ["1"], ["2", "3", "4"], ["picture number 0", "5"]]
NAMED = SourceOptions(negative_column="wrong")


def rows_of(folder, cells):
    saved = corpus.save_pictures(folder, make_pairs(len(cells)))
    return [
        {"image": path, "caption": text} | ({"wrong": cell} if cell else {})
        for (path, text), cell in zip(saved, cells, strict=True)
    ]


def write_csv(folder, cells):
    with open(folder / "pairs.csv", "w") as file:
        rows = [
            [*cell[:1], ""][:1] + list(row.values())[:2]
            for row, cell in zip(rows_of(folder, cells), cells, strict=True)
        ]
        csv.writer(file).writerows([["wrong", "image", "caption"], *rows])
    return folder / "pairs.csv"


def write_json(folder, cells):
    return corpus.write_json(folder / "pairs.json", rows_of(folder, cells))


def write_metadata(folder, cells):
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows_of(folder, cells))))
    return folder


def write_sidecars(folder, cells):
    for row in rows_of(folder, cells):
        corpus.write_json((folder / row["image"]).with_suffix(".json"), row)
    return folder


def write_parquet(folder, cells, images=None):
    paths, texts = zip(*corpus.save_pictures(folder, make_pairs(len(cells))), strict=True)
    columns = {"image": images or paths, "text": texts, "wrong": [one or None for one in cells]}
    return corpus.write_parquet(folder / "pairs.parquet", **columns)


def write_parquet_bytes(folder, cells):
    return write_parquet(folder, cells, list(map(corpus.picture, range(len(cells)))))


def write_tar(folder, cells):
    members = [
        (f"{n}.{kind}", content)
        for n, ((image, text), cell) in enumerate(zip(make_pairs(len(cells)), cells, strict=True))
        for kind, content in (
            ("png", image),
            ("txt", text.encode()),
            ("json", json.dumps({"wrong": cell}).encode()),
        )
    ]
    return corpus.write_tar(folder / "0.tar", members)


def write_tfds(folder, cells):
    from tensorflow_datasets import features

    pairs = zip(make_pairs(len(cells)), cells, strict=True)
    examples = [{"image": image, "text": text, "wrong": cell} for (image, text), cell in pairs]
    kinds = {"text": features.Text(), "wrong": features.Sequence(features.Text())}
    return corpus.prepare_tfds(folder, kinds, {"train": examples})


WRITERS = [write_csv, write_json, write_metadata, write_sidecars, write_parquet]
WRITERS += [write_parquet_bytes, write_tar, write_tfds, rows_of]


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_has_them_only_when_the_column_is_named(tmp_path, write):
    spec = write(tmp_path, CELLS)
    named, plain = open_source(spec, NAMED), open_source(spec)
    wanted = [tuple(cell[:1] if write is write_csv else cell) for cell in CELLS]
    assert [record.negatives for record in named.records()] == wanted
    assert [record.texts for record in named.records()] == [(t,) for _, t in make_pairs(4)]
    assert set(sample_texts(named, 99)) - set(sample_texts(plain, 99)) >= {"1", "2"}
    assert fingerprint(named) != fingerprint(plain)
    with pytest.raises(UserError, match="negative_column is 'typo', but"):
        open_source(spec, SourceOptions(negative_column="typo"))


def test_tables_of_other_kinds(tmp_path):
    def negatives(*arguments, column="wrong"):
        source = table(tmp_path, *arguments, negative_column=column)
        return [record.negatives for record in source.records()]

    assert negatives("a.jpg,a dog asleep,a cat asleep", column="2") == [("a dog asleep",)]
    assert negatives("image,caption,text\na.jpg,cat,dog", column="text") == [("dog",)]
    assert negatives("image,label,wrong,split\na.jpg,cat,a dog,train") == [("a dog",)]
    rows = [{"image": "a.jpg", "text": "x"}] * 150 + [{"image": "a.jpg", "text": "x", "wrong": [7]}]
    assert negatives("\n".join(map(json.dumps, rows)), "late.jsonl")[-2:] == [(), ("7",)]
    with pytest.raises(UserError, match="but found 'image', 'caption'"):
        negatives("image,caption\na.jpg,cat")


@pytest.mark.parametrize("write", [write_json, write_tar])
def test_they_are_drawn_without_replacement_and_change_nothing_else(tmp_path, write):
    spec = write(tmp_path, CELLS)
    options = {"crop": 0.5, "flip": True, "workers": 0}
    plain = train(spec, 30, **options)
    options |= {"negative_column": "wrong", "negatives_per_picture": 2}
    batches = train(spec, 30, **options)
    assert (joined(batches), plain[0].negatives) == (joined(plain), None)
    text_of = {TOKENIZER([text]).tobytes(): text for cell in CELLS for text in cell}
    drawn = collections.defaultdict(set)
    for batch in batches:
        numbers = corpus.numbers(batch.pixels)
        for number, tokens, ids, valid in zip(numbers, *batch.negatives, strict=True):
            texts = [text_of[row.tobytes()] for row in tokens[valid]]
            drawn[number].add("+".join(sorted(texts)))
            is_caption = (ids[valid] == batch.text_ids[numbers.index(0)]).tolist()
            assert is_caption == [text == "picture number 0" for text in texts]
    assert drawn == {0: {""}, 1: {"1"}, 2: {"2+3", "2+4", "3+4"}, 3: {"5+picture number 0"}}
    resumed = train(spec, 5, positions=stored(batches[24]), **options)
    np.testing.assert_equal([b.negatives for b in resumed], [b.negatives for b in batches[25:]])


def test_a_row_of_padding_has_none(tmp_path):
    config = DataConfig(source=str(write_json(tmp_path, [["1"]] * 40)), negative_column="wrong")
    (tmp_path / "images/0003.png").unlink()

    def screen(batch):
        return batch._replace(valid=batch.valid & (np.arange(40) >= 10))

    arguments = open_splits(config)[0], config, corpus.SPEC, TOKENIZER
    batches = training_batches(*arguments, batch_size=40, seed=0, screen=screen)
    with contextlib.closing(batches):
        batch = next(batches)
    assert batch.negatives.valid.tolist() == batch.valid[:, None].tolist()


def test_one_training_source_with_the_column_is_enough(tmp_path):
    without = str(corpus.write_csv(tmp_path / "plain", make_pairs(9)[4:]))
    options = {"negative_column": "wrong", "mixture": {str(write_json(tmp_path, [["1"]] * 4)): 1}}
    (batch,) = train(without, 1, eval_source=without, **options)
    assert batch.negatives.valid[:, 0].tolist() == ["plain" not in name for name in batch.names]
    with pytest.raises(UserError, match="negative_column is 'wrong'"):
        train(without, 1, negative_column="wrong")
    with pytest.raises(UserError, match="opened without it"):
        open_run_sources(DataConfig(negative_column="wrong"), dataset=open_source(without))


def test_the_command_counts_them(tmp_path, capsys):
    spec = str(write_json(tmp_path, [["picture number 0", "1"], [], ["2"]]))
    assert main(["data", spec, "--negative_column", "wrong"]) == 0
    printed = capsys.readouterr().out
    assert "3 hard negatives for 2 records; 1 records have none\n  1 of them equal" in printed
