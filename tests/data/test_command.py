import json
import subprocess
import sys

import pytest

from siglip_jax.cli.main import main
from siglip_jax.data import speed
from tests.data.corpus import make_pairs, picture, write_csv, write_files

HOSTILE = ["<script>alert(1)</script>", "=HYPERLINK(1)", "[red]x[/red] \x1b[2J"]


def test_json_counts_what_is_usable_skipped_repeated_and_cut(tmp_path, capsys):
    long = " ".join(map(str, range(100)))
    pairs = [*make_pairs(4, corrupt={1}), (picture(0), "picture number 2"), (picture(5), long)]
    assert main(["data", str(write_csv(tmp_path, [*pairs, (picture(6), "NA")])), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["pairs"], found["pictures"], found["skipped"]) == (6, 5, 1)
    assert [one["text"] for one in found["examples"]] == [text for _, text in pairs[:1] + pairs[2:]]
    assert found["skipped_records"] == [
        {"image": str(tmp_path / "images/0001.png"), "reason": "truncated or damaged image"}
    ]
    assert found["most_repeated"] == [{"text": "picture number 2", "count": 2}]
    assert (found["truncated_captions"], found["truncated_examples"]) == (1, [long])


def test_captions_stay_text_in_the_terminal_and_the_sheet(tmp_path, capsys):
    table = write_csv(tmp_path, [(picture(n), text) for n, text in enumerate(HOSTILE)])
    for _ in range(2):  # the second run replaces the first one's sheet
        assert main(["data", str(table), "--sheet", str(tmp_path / "sheet.html")]) == 0
    printed, sheet = capsys.readouterr().out, (tmp_path / "sheet.html").read_text()
    assert all(repr(text) in printed for text in HOSTILE)
    assert "\x1b" not in printed
    assert "<script" not in sheet
    assert "&lt;script&gt;alert(1)" in sheet
    assert sheet.count("data:image/jpeg") == 3


def test_it_says_how_the_source_was_read(tmp_path, capsys):
    files = [f"{split}/{pet}/1.png" for split in ("Train", "Test") for pet in ("cat", "d\x1bg")]
    write_files(tmp_path, [*files, "preview.png", "Train/cat/@eaDir/1.png"])
    assert main(["data", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[0] == (
        f"{tmp_path}/Train: a folder for each class; split Train (also Test); "
        "2 classes: 'cat', 'd\\x1bg'; ignored 'Train/cat/@eaDir', 'preview.png'"
    )
    assert main(["data", str(tmp_path), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out).items()
        >= {
            "layout": "a folder for each class",
            "split": "Train",
            "splits": ["Test", "Train"],
            "test_split": f"{tmp_path}:Test",
        }.items()
    )


def test_a_very_long_caption_is_shown_in_part(tmp_path, capsys):
    table = write_csv(tmp_path, [(picture(n), 20_000 * "long ") for n in range(2)])
    assert main(["data", str(table), "--json", "--sheet", str(tmp_path / "sheet.html")]) == 0
    assert max(len(capsys.readouterr().out), (tmp_path / "sheet.html").stat().st_size) < 20_000


def test_a_sheet_never_replaces_another_file(tmp_path, capsys):
    table = write_csv(tmp_path, make_pairs(2))
    before = table.read_bytes()
    assert main(["data", str(table), "--sheet", str(table)]) == 1
    assert "is not a contact sheet" in capsys.readouterr().err
    assert table.read_bytes() == before


def test_a_source_without_a_usable_pair_says_how_it_was_read_and_fails_in_one_line(
    tmp_path, capsys
):
    table = str(write_csv(tmp_path, [(b"", "x")]))
    assert main(["data", table]) == 1
    printed = capsys.readouterr()
    assert printed.out.startswith(f"{table}: a table with pictures in 'image'")
    assert (printed.err.count("\n"), "1 × empty image" in printed.err) == (1, True)
    assert main(["data", table, "--json"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "a table with pictures in 'image'" in printed.err) == ("", True)


def test_a_negative_label_can_be_named(tmp_path, capsys):
    table = write_csv(tmp_path, [(picture(0), -1), (picture(1), 1)], header=("image", "label"))
    assert main(["data", str(table), "--class_names", "-1=cat", "1=dog", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == {"cat": 1, "dog": 1}


def test_checking_a_table_loads_no_heavy_library(tmp_path):
    code = (
        "import sys; from siglip_jax.cli.main import main; main(['data', sys.argv[1]]);"
        "assert not {'jax', 'grain', 'tensorflow_datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_csv(tmp_path, make_pairs(2))], check=True)


def test_speed_is_measured_in_the_workers_that_are_asked_for(tmp_path, capsys, monkeypatch):
    measure = speed.measure_speed
    monkeypatch.setattr(speed, "measure_speed", lambda *given: measure(*given[:-1], given[-1] / 10))
    table = str(write_csv(tmp_path, make_pairs(40, corrupt=range(20))))
    options = ["--speed", "--seconds=1", "--image_size=16", "--crop=0.5", "--workers=1"]
    assert main(["data", table, *options, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["workers"], found["image_size"], found["batch_size"]) == (1, 16, 40)
    assert found["pairs_per_second"] > 0 < found["trainer_microseconds_per_pair"]
    assert main(["data", table, *options]) == 0
    assert "pairs a second at 16 px" in capsys.readouterr().out


@pytest.mark.parametrize("options", [["--workers=2"], ["--speed", "--limit=5"]])
def test_an_option_that_would_do_nothing_is_refused(options, capsys):
    with pytest.raises(SystemExit):
        main(["data", "scenes", *options])
    assert "--speed" in capsys.readouterr().err.splitlines()[-1]
