"""Labels get the right names in every format, or an error says how to give them."""

import json

import pytest

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.sources import fingerprint
from siglip_jax.errors import UserError
from siglip_jax.evaluation.config import read_eval_config
from tests.data.corpus import opened, picture, texts_of, write_files, write_parquet, write_tar

NAMES = tuple("abcdefghijkl")


def as_csv(folder, labels):
    rows = "".join(f'{n}.png,"{label}"\n' for n, label in enumerate(labels))
    return write_files(folder, [("t.csv", f"image,label\n{rows}")]) + "/t.csv"


def as_jsonl(folder, labels):
    rows = [json.dumps({"image": f"{n}.png", "label": label}) for n, label in enumerate(labels)]
    return write_files(folder, [("t.jsonl", "\n".join(rows))]) + "/t.jsonl"


def as_parquet_paths(folder, labels):
    return write_parquet(folder / "t.parquet", image=len(labels) * ["a.png"], label=labels)


def as_parquet(folder, labels):
    return write_parquet(folder / "t.parquet", image=len(labels) * [picture(0)], label=labels)


def as_tar(folder, labels):
    members = [
        (f"{n}.{kind}", content)
        for n, label in enumerate(labels)
        for kind, content in (("png", picture(0)), ("cls", f"{label}\n".encode()))
    ]
    return write_tar(folder / "0.tar", members)


def as_folders(folder, labels):
    return write_files(folder, [f"{label}/a.png" for label in labels])


FORMATS = [as_csv, as_jsonl, as_parquet_paths, as_parquet, as_tar, as_folders]


def named(write, folder, labels, names):
    """Each label's class name, or None."""
    records = list(opened(write(folder, labels), class_names=tuple(names)).records())
    if write is as_folders:
        records.sort(key=lambda record: [*map(str, labels)].index(record.name.split("/")[-2]))
    return [record.texts[0] if record.texts else None for record in records]


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (list(range(12)), NAMES, NAMES),
        ([float(n) for n in range(12)], NAMES, NAMES),
        ([f"{n:02}" for n in range(12)], NAMES, NAMES),
        ([f"{n:.18e}" for n in range(12)], NAMES, NAMES),
        (list(range(1, 13)), NAMES, NAMES),
        ([3, 1, 2], "abc", "cab"),
        ([10, 5, 200], "abc", "bac"),
        ([0, 2], "abc", "ac"),
        ([1, 3], "abc", "ac"),
        ([-1, 0, 1], "ab", [None, "a", "b"]),
        ([1, 2], ["1=a", "2=b", "3=c"], "ab"),
        ([1.0, 2.0, 255.0], ["0=a", "1=b", "2=c"], ["b", "c", None]),
    ],
)
def test_numbers_get_the_right_names(tmp_path, write, labels, names, expected):
    assert named(write, tmp_path, labels, names) == list(expected)


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize("labels", [[1, 2], [0, 1, 2, 3], [5, 7], [-1, 0, 1]])
def test_numbers_that_three_names_fit_in_two_ways_or_none(tmp_path, write, labels):
    with pytest.raises(UserError, match="unclear: write each of class_names as LABEL=NAME"):
        named(write, tmp_path, labels, "abc")


@pytest.mark.parametrize(
    ("write", "labels"), [(as_csv, ["1,0", "NA", "0,0"]), (as_parquet, [1.0, float("nan"), 0.0])]
)
def test_a_gap_among_numbers_is_no_class(tmp_path, write, labels):
    assert named(write, tmp_path, labels, "ab") == ["b", None, "a"]


@pytest.mark.parametrize("write", [as_csv, as_parquet, as_folders])
def test_names_with_numbers_in_them_have_two_orders(tmp_path, write):
    with pytest.raises(UserError, match="may list 'c10' before 'c2' or after it"):
        named(write, tmp_path, ["c1", "c2", "c10"], "abc")
    assert named(write, tmp_path, ["c1", "c2", "c10"], ["c1=a", "c2=b", "c10=c"]) == list("abc")


@pytest.mark.parametrize("write", [as_csv, as_parquet, as_folders])
def test_names_of_mixed_case_have_two_orders(tmp_path, write):
    with pytest.raises(UserError, match="may list 'Bee' before 'ant' or after it"):
        named(write, tmp_path, ["ant", "Bee", "cat"], "abc")


@pytest.mark.parametrize("write", [as_csv, as_parquet, as_folders])
@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["cat", "dog"], ["dog", "cat"], ["cat", "dog"]),
        (["ant", "Sea_lion"], ["Ant", "sea lion"], ["Ant", "sea lion"]),
        (["c1", "c2", "c10"], ["c1", "c2", "c10"], ["c1", "c2", "c10"]),
    ],
)
def test_the_labels_own_words_are_matched_by_name(tmp_path, write, labels, names, expected):
    assert named(write, tmp_path, labels, names) == expected


def test_a_sorted_tar_is_read_until_its_numbering_shows(tmp_path):
    assert named(as_tar, tmp_path, [-1, *300 * [1], 2], "ab")[-2:] == ["a", "b"]


def test_digit_folders_are_classes_in_their_natural_order(tmp_path):
    source = opened(as_folders(tmp_path, range(12)))
    assert source.class_names == tuple(map(str, range(12)))
    assert all(r.texts == (r.name.split("/")[-2],) == (str(r.label),) for r in source.records())


@pytest.mark.parametrize(
    "files",
    [
        ["2019/a.png", "2020/a.png"],
        ["20190301/a.png", "20190302/a.png"],
        ["2020/01/a.png", "2020/02/a.png"],
        ["00000/a.png", ("00000/a.json", "{}"), "00001/b.png", ("00001/b.json", "{}")],
    ],
)
def test_dates_and_download_batches_are_no_classes(tmp_path, files):
    source = opened(write_files(tmp_path, files))
    assert (source.class_names, source.size) == (None, 2)


def test_the_fingerprint_follows_which_name_a_number_has(tmp_path):
    table = as_csv(tmp_path, [0, 1])
    lists = [("a", "b"), ("0=a", "1=b"), ("1=a", "0=b")]
    plain, spelt, swapped = (fingerprint(opened(table, class_names=names)) for names in lists)
    assert plain == spelt != swapped


def test_class_names_leave_captioned_tars_alone(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.png", picture(0)), ("a.txt", b"a kite")])
    assert texts_of(opened(tmp_path, class_names=("a", "b"))) == ["a kite"]


def test_one_string_means_a_list_of_one(tmp_path):
    (tmp_path / "eval.yaml").write_text("templates: a photo of {}\nclass_names: cat")
    for options in (
        SourceOptions(templates="a photo of {}", class_names="cat"),
        read_eval_config(str(tmp_path / "eval.yaml")),
    ):
        assert (options.templates, options.class_names) == (("a photo of {}",), ("cat",))
