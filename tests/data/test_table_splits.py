"""Tables with a column that names each row's split."""

import json
import os

import pyarrow as pa
import pyarrow.parquet
import pytest

from siglip_jax.data.config import DataConfig
from siglip_jax.data.formats import chunks, row_file
from siglip_jax.data.sources import fingerprint, open_run_sources, open_source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.config import EvalConfig
from tests.data.written_tables import table

SPLITS = ["train", "test", "train", "val", " Train", None, "train"]
LABELS = ["dog", "cat", "emu", "emu", "dog", "dog", "emu"]


def write(folder, kind="csv", text="label", splits=SPLITS, labels=LABELS, column="Split"):
    cells = enumerate(zip(labels, splits, strict=True))
    rows = [{column: split, "image": f"{n}.jpg", text: label} for n, (label, split) in cells]
    path = folder / f"pairs.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    elif kind == "csv":
        lines = [rows[0], *(row.values() for row in rows)]
        path.write_text("".join(",".join(cell or "" for cell in line) + "\n" for line in lines))
    else:
        path.write_text(json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def numbers(source):
    return [int(os.path.basename(record.name)[0]) for record in source.records()]


@pytest.mark.parametrize("kind", ["csv", "json", "jsonl", "parquet"])
def test_a_split_chooses_rows_and_keeps_the_tables_classes(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(chunks, "BLOCK", 100)
    monkeypatch.setattr(row_file, "CHUNK", 3)
    path = write(tmp_path, kind)
    train, test = open_source(f"{path}:train"), open_source(f"{path}:test")
    assert (numbers(train), numbers(test)) == ([0, 2, 4, 6], [1])
    assert train.class_names == test.class_names == ("cat", "dog", "emu")
    assert (train.labels.tolist(), test.labels.tolist()) == ([1, 2, 1, 2], [0])
    assert (train.split, train.test_split, test.test_split) == ("train", f"{path}:val", None)
    assert numbers(open_source(f"{path}:validation")) == [3]
    assert "rows without a split (1)" in train.describe()


@pytest.mark.parametrize("text", ["caption", "label"])
def test_a_fingerprint_is_that_of_the_rows_alone(tmp_path, text):
    path = write(tmp_path, text=text)
    for ending, kept in (("", range(7)), (":all", range(7)), (":train", [0, 2, 4, 6])):
        plain = f"image,{text}\n" + "".join(f"{n}.jpg,{LABELS[n]}\n" for n in kept)
        assert fingerprint(open_source(path + ending)) == fingerprint(
            table(tmp_path, plain, "plain.csv")
        )


def test_without_a_split_it_is_whole_and_says_so(tmp_path):
    source = EvalConfig(source=write(tmp_path)).open()
    assert (source.size, source.split, source.splits) == (7, None, ("test", "train", "val"))
    assert "all rows, of the splits test, train, val" in source.describe()


@pytest.mark.parametrize(
    ("ending", "holdout", "trained", "scored"),
    [
        ("", "auto", 4, [3]),
        ("", 0.0, 7, None),
        ("", 0.2, 7, None),
        (":all", "auto", 7, None),
        (":train", 0.0, 4, [3]),
    ],
)
def test_an_automatic_holdout_is_the_tables_own(tmp_path, ending, holdout, trained, scored):
    sources = open_run_sources(DataConfig(source=write(tmp_path) + ending, holdout=holdout))
    (train,), (test,) = sources.train, sources.tests
    assert (train.size, test and numbers(test)) == (trained, scored)


@pytest.mark.parametrize("text", ["caption", "label"])
def test_rows_without_texts_are_not_scored(tmp_path, text):
    path = write(tmp_path, text=text, splits=["train", "val", "test"], labels=["a", None, "a"])
    assert open_source(f"{path}:train").test_split == f"{path}:test"


def test_a_split_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(UserError, match="no split 'dev': end it in :test or :train or :val"):
        open_source(write(tmp_path) + ":dev")
    toys = write(tmp_path, column="set", splits=["castle", "train", "farm"], labels="abc")
    with pytest.raises(UserError, match="has no splits"):
        open_source(f"{toys}:train")
