"""Sources on S3, through s3fs."""

import random
import subprocess
import sys

import pytest
from fsspec.config import conf, set_conf_env

from siglip_jax.cli.main import main
from siglip_jax.data.sources import fingerprint, open_source
from siglip_jax.storage import Path, bucket, outages
from siglip_jax.storage.blocks import BLOCK
from tests.bucket.server import upload
from tests.bucket.settings import QUICK_TO_COMPILE
from tests.bucket.test_sources import PAIRS, uploaded
from tests.data import corpus
from tests.data.corpus import WRITERS, read_pairs
from tests.train import small

pytestmark = [pytest.mark.bucket, pytest.mark.xdist_group("s3")]
LARGE = random.Random(0).randbytes(2 * BLOCK + 12345)


@pytest.fixture
def new_client(s3_server):
    """One that reads the environment as the test has left it."""
    from siglip_jax.storage.s3 import Client

    def forget():
        bucket._connect.cache_clear()
        Client.clear_instance_cache()

    forget()
    yield
    forget()


def failure(capsys, *command, code=1):
    assert main(list(map(str, command))) == code
    (line,) = [x for x in capsys.readouterr().err.splitlines() if x.startswith("siglip ")]
    return line


@pytest.mark.parametrize("write", [w for w in WRITERS if w is not corpus.write_array_records])
def test_every_format_gives_what_it_gives_from_a_disk(tmp_path, s3, write):
    local, remote = uploaded(write, PAIRS[:3], tmp_path, s3)
    assert read_pairs(remote) == PAIRS[:3]
    assert fingerprint(open_source(remote)) == fingerprint(open_source(local))


def test_shards_go_by_a_wildcard_or_their_folder_too(tmp_path, s3):
    uploaded(corpus.write_tars, PAIRS, tmp_path, s3)
    for source in (f"{s3}/*.tar", s3, f"{s3}/"):
        assert read_pairs(source) == PAIRS


def test_class_folders_may_have_any_names_and_a_consoles_placeholders(tmp_path, s3):
    names = ["a+b c/1.png", "a+b c/2 #?.png", "50% 猫/1%20.png"]
    upload(corpus.write_files(tmp_path, names), s3)
    for folder in (s3, s3 / "a+b c", s3 / "none yet"):
        s3._store.client.pipe_file(f"{folder}/", b"")
    assert len(pairs := read_pairs(s3)) >= 3
    assert pairs == read_pairs(tmp_path)


def test_a_table_may_name_pictures_by_their_urls(tmp_path, s3):
    rows = corpus.save_pictures(tmp_path, PAIRS[:3])
    upload(tmp_path, s3)
    table = "image,caption\n" + "".join(f"{s3}/{path},{text}\n" for path, text in rows)
    for path in (Path(tmp_path, "pairs.csv"), s3 / "elsewhere/pairs.csv"):
        path.write_text(table)
        assert read_pairs(path) == PAIRS[:3]


def test_a_table_may_name_pictures_in_a_folder_beside_its_own(tmp_path, s3):
    rows = corpus.save_pictures(tmp_path, PAIRS[:3])
    upload(tmp_path, s3)
    table = "image,caption\n" + "".join(f"../{path},{text}\n" for path, text in rows)
    (s3 / "tables/pairs.csv").write_text(table)
    assert read_pairs(s3 / "tables/pairs.csv") == PAIRS[:3]


def test_a_missing_empty_or_refused_picture_is_skipped_as_on_a_disk(tmp_path, s3, s3_server):
    _, remote = uploaded(corpus.write_csv, PAIRS[:4], tmp_path, s3)
    (s3 / "images/0000.png").unlink()
    (s3 / "images/0001.png").write_bytes(b"")
    s3_server.fault = lambda request: (403, "AccessDenied") if "0002.png" in request else None
    reasons = [reason for _, reason in corpus.train(remote, 1, batch_size=4)[0].skipped]
    assert set(reasons) == {
        "missing image file",
        "empty image",
        "unreadable image file (Permission denied)",
    }


def test_a_policy_may_open_only_one_folder(tmp_path, s3_server):
    """S3 then answers 403, not 404, for a key that is absent."""
    s3 = Path("s3://bucket/teams/ours")
    _, remote = uploaded(corpus.write_tars, PAIRS, tmp_path, s3)
    folder = str(s3).removeprefix("s3://bucket/")
    allowed = (f"prefix={folder}/", *(f"{folder}/0000{n}.tar?" for n in range(3)))
    s3_server.fault = lambda r: None if any(a in r for a in allowed) else (403, "AccessDenied")
    for source in (remote, s3, f"{s3}/*.tar"):
        assert read_pairs(source) == PAIRS


@pytest.mark.parametrize("write", [corpus.write_csv, corpus.write_tars])
def test_one_file_may_be_read_without_leave_to_list(tmp_path, s3, s3_server, write):
    _, remote = uploaded(write, PAIRS, tmp_path, s3)
    s3_server.fault = lambda request: (403, "AccessDenied") if "list-type" in request else None
    assert read_pairs(remote.replace("{00000..00002}", "00000"))[:3] == PAIRS[:3]


def test_a_run_trains_on_it_and_scores_and_embeds_it(tmp_path, s3, capsys):
    upload(shards := corpus.write_scene_shards(tmp_path / "shards", 3, 16), s3)
    run = str(tmp_path / "run")
    changes = {"steps": 2, "data.source": f"{s3}/{{0..1}}.tar", "data.eval_source": f"{s3}/2.tar"}
    changes |= QUICK_TO_COMPILE
    assert main(["train", "quickstart", "--workdir", run, *small.flags(changes)]) == 0
    capsys.readouterr()
    printed = []
    for folder in (s3, shards):
        assert main(["eval", run, f"{folder}/2.tar"]) == 0
        printed.append(capsys.readouterr().out.replace(str(folder), ""))
    assert printed[0] == printed[1]
    assert main(["embed", run, str(s3), "--out", str(tmp_path / "index")]) == 0
    assert "48" in capsys.readouterr().out


def test_listings_and_sizes_are_never_stale(s3, s3_server):
    (s3 / "a").write_bytes(b"1")
    assert (list(s3.files()), s3.sizes(["a"]), (s3 / "b").exists()) == (["a"], [1], False)
    for name, content in (("a", b"22"), ("b", b""), ("c/d", b"333")):
        s3_server.put(s3 / name, content)
    assert [path.name for path in s3.iterdir()] == ["a", "b", "c"]
    assert list(s3.files()) == ["a", "b", "c/d"]
    assert [((s3 / n).exists(), (s3 / n).is_dir()) for n in "bc"] == [(True, False), (True, True)]
    s3_server.reset()
    assert s3.sizes(["b", "a"]) == [0, 2]
    assert len(s3_server.requests) == 1
    with pytest.raises(FileNotFoundError, match="missing"):
        s3.sizes(["a", "missing"])


@pytest.mark.parametrize(("size", "requests"), [(0, 1), (1, 1), (BLOCK, 1), (len(LARGE), 3)])
def test_a_file_costs_one_request_a_block_and_no_more(s3, s3_server, size, requests):
    (s3 / "file").write_bytes(LARGE[:size])
    s3_server.reset()
    assert (s3 / "file").read_bytes() == LARGE[:size]
    assert len(s3_server.requests) == requests


@pytest.mark.parametrize("heeds_conditions", [True, False])
@pytest.mark.parametrize("later", [LARGE[::-1], b"short", None], ids=["same size", "short", "gone"])
def test_a_file_that_is_replaced_meanwhile_is_refused(s3, s3_server, later, heeds_conditions):
    (path := s3 / "file").write_bytes(LARGE)
    s3_server.heeds_conditions = heeds_conditions
    with path.open("rb") as file:
        path.write_bytes(later) if later else path.unlink()
        with pytest.raises(OSError, match="Replaced or deleted while it was being read"):
            file.read()


FAULTS = [(500, "InternalError"), (503, "SlowDown"), (400, "RequestTimeout"), "cut", "drop"]


@pytest.mark.parametrize("how", FAULTS, ids=str)
def test_a_passing_fault_is_waited_out(s3, s3_server, monkeypatch, how):
    monkeypatch.setattr(outages.random, "uniform", lambda *_: 0)
    (s3 / "file").write_bytes(LARGE)
    for struck, ask, expected in (
        (f"bytes={BLOCK}-", (s3 / "file").read_bytes, LARGE),
        ("list-type", lambda: list(s3.files()), ["file"]),
    ):
        s3_server.reset()
        s3_server.fail(2, struck, how)
        assert ask() == expected
        assert len(s3_server.failed) == 2
        assert sum("bytes=0-" in request for request in s3_server.requests) <= 1


def test_an_endless_outage_is_no_mistake_and_no_damage(
    tmp_path, s3, s3_server, monkeypatch, capsys
):
    _, remote = uploaded(corpus.write_tars, PAIRS, tmp_path, s3)
    monkeypatch.setattr(outages, "RETRY_SECONDS", 0)
    s3_server.fail(99, "00001.tar? bytes", (503, "SlowDown"))
    assert "00001.tar has not answered" in failure(capsys, "data", remote, code=75)


@pytest.mark.parametrize(
    ("source", "fault", "message"),
    [
        ("s3://bucket/missing.csv", None, "no such file or folder: s3://bucket/missing.csv"),
        ("s3://misspelt/{0..1}.tar", None, "no such file or folder: s3://misspelt/0.tar"),
        ("s3://misspelt", None, "no such file or folder: s3://misspelt"),
        ("s3://no bucket/0.tar", None, "Invalid bucket name"),
        ("s3://bucket/*.tar", (403, "AccessDenied"), "Access denied"),
        ("s3://bucket/*.tar", (403, "InvalidAccessKeyId"), "refuses the credentials"),
        ("s3://bucket/*.tar", (400, "ExpiredToken"), "refuses the credentials (ExpiredToken)"),
    ],
)
def test_mistakes_end_at_once_in_one_line(s3_server, capsys, source, fault, message):
    s3_server.fault = lambda request: fault
    assert message in failure(capsys, "data", source)


@pytest.mark.usefixtures("new_client")
class TestSetup:
    def test_without_credentials_it_says_how_to_read_a_public_bucket(
        self, s3_server, monkeypatch, capsys
    ):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        assert "FSSPEC_S3_ANON=true" in failure(capsys, "data", "s3://bucket/0.tar")
        assert not s3_server.requests

    def test_a_public_bucket_needs_none(self, s3, s3_server, monkeypatch):
        s3_server.put(s3 / "a", b"1")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setitem(conf, "s3", {})
        set_conf_env(conf, {"FSSPEC_S3_ANON": "true"})
        assert [path.read_bytes() for path in s3.iterdir()] == [b"1"]
        assert all(request.endswith("anonymous") for request in s3_server.requests)

    def test_an_unknown_profile_is_named(self, monkeypatch, capsys):
        monkeypatch.setenv("AWS_PROFILE", "misspelt")
        assert "(misspelt) could not be found" in failure(capsys, "data", "s3://bucket/0.tar")

    def test_without_s3fs_it_says_how_to_install_it(self, monkeypatch, capsys):
        monkeypatch.setitem(sys.modules, "s3fs", None)
        monkeypatch.delitem(sys.modules, "siglip_jax.storage.s3")
        assert "pip install 'siglip-jax[s3]'" in failure(capsys, "data", "s3://bucket/0.tar")


def test_reading_imports_no_other_stores_client_and_ends_quietly(s3):
    (s3 / "a").write_text("1")
    code = (
        "import sys; from siglip_jax.storage import Path; "
        "print(Path(sys.argv[1]).read_text(), {'gcsfs', 'google.auth', 'jax'} & set(sys.modules))"
    )
    ended = subprocess.run([sys.executable, "-c", code, s3 / "a"], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr) == ("1 set()\n", "")


def test_array_records_are_refused_with_what_to_do(tmp_path, s3, capsys):
    _, remote = uploaded(corpus.write_array_records, PAIRS, tmp_path, s3)
    assert "only from a disk or gs://" in failure(capsys, "data", remote)


def test_a_refused_login_is_no_fault_of_a_picture(tmp_path, s3, s3_server, capsys):
    (table := tmp_path / "pairs.csv").write_text(f"image,caption\n{s3}/0.png,a cat\n")
    s3_server.fault = lambda request: (400, "ExpiredToken")
    assert "refuses the credentials" in failure(capsys, "data", table)
    with pytest.raises(outages.Unusable):
        corpus.train(table, 1, batch_size=1)
