import os

import pytest

from tests.bucket.server import is_isolated


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A working folder, in which neither client reports on itself or finds anyone's account."""
    if not is_isolated():
        pytest.skip("needs a network namespace that has only loopback: run `make bucket`")
    home = tmp_path_factory.mktemp("home")
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",  # which would ask a cloud's metadata server
        "WANDB_X_SAVE_REQUIREMENTS": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
        **dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(home)),
        "NETRC": str(home / "nothing"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.chdir(home)
        yield home
        import wandb

        wandb.teardown()
