import os
import uuid

import pytest

from siglip_jax.storage import Path
from tests.bucket.server import Server, is_isolated


@pytest.fixture(scope="session")
def running_server():
    if not is_isolated():
        pytest.skip("needs a network namespace that has only loopback: run `make bucket`")
    from fsspec.config import conf, set_conf_env

    with Server() as server:
        os.environ |= server.environment
        set_conf_env(conf)  # It read the environment when it was imported.
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server):
    running_server.reset()
    yield running_server
    running_server.reset()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    """A new folder, with a name that is awkward in URLs and in patterns."""
    (working := tmp_path / "working folder").mkdir()
    monkeypatch.chdir(working)
    yield Path(f"gs://bucket/Thesis [2026]/{uuid.uuid4().hex[:8]}")
    assert not list(working.iterdir())  # such as a folder named `gs:`


@pytest.fixture(scope="session")
def running_s3_server(tmp_path_factory):
    if not is_isolated():
        pytest.skip("needs a network namespace that has only loopback: run `make bucket`")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    nothing = str(tmp_path_factory.mktemp("aws") / "nothing")
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # so that it is our own patience that is tested
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], nothing),
    }
    from tests.bucket.s3_server import S3Server

    with S3Server() as server:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.port}"
        yield server
        server.shutdown()


@pytest.fixture
def s3_server(running_s3_server):
    running_s3_server.reset()
    yield running_s3_server
    running_s3_server.reset()


@pytest.fixture
def s3(s3_server):
    """As `bucket`, on S3."""
    return Path(f"s3://bucket/Thesis [2026]/{uuid.uuid4().hex[:8]}")
