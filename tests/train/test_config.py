import pytest

from siglip_jax.cli.main import main
from siglip_jax.errors import UserError
from siglip_jax.shipped import CONFIGS, names_in
from siglip_jax.train.config_file import load_config, to_yaml


@pytest.mark.parametrize("name", names_in(CONFIGS))
def test_shipped_configs_survive_being_stored(name, tmp_path):
    config = load_config(name, {"init": "some/model"} if name.startswith("finetune") else {})
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_overrides_are_read_by_the_type_of_their_key():
    overrides = {
        "optimizer.learning_rate": "3e-4",
        "data.source": "007",
        "data.flip": "True",
        "data.templates": '["a {}", "the {}"]',
        "batch_ramp": "{10: 8, 20: 16}",
        "loss.bias": "-10",
        "eval_every": "null",
    }
    config = load_config("quickstart", overrides)
    assert (config.optimizer.learning_rate, config.loss.bias) == (3e-4, -10.0)
    assert (config.data.source, config.data.flip, config.eval_every) == ("007", True, None)
    assert config.data.templates == ("a {}", "the {}")
    assert [config.batch_size_at(step) for step in (9, 10, 20)] == [8, 16, config.batch_size]


def test_a_column_may_be_given_by_its_number(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: quickstart\ndata: {text_column: 2}")
    assert load_config(tmp_path / "a.yaml").data.text_column == "2"


def test_a_file_extends_another(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: quickstart\nseed: 3\nloss: {bias: prior}\n")
    text = "\ufeffextends: base.yaml\r\ndata:\r\noptimizer.learning_rate: 1e-2\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    config = load_config(tmp_path / "mine.yaml")
    assert (config.seed, config.loss.bias, config.data.source) == (3, "prior", "scenes")
    assert config.optimizer.learning_rate == 0.01


def test_epochs_given_later_replace_steps(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: quickstart\nepochs: 2\n")
    assert load_config(tmp_path / "mine.yaml").steps is None
    assert load_config("quickstart", {"epochs": "2"}).steps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 5\noptimiser: {learning_rate: 1}", "did you mean 'optimizer.learning_rate'"),
        ("steps: [5", "not valid YAML"),
        ("- steps", "key: value"),
        ("extends: mine.yaml", "extends itself"),
        ("steps: 5\ndata: pairs.csv", "did you mean 'data.source'"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quickstart --batchsize 8", "did you mean 'batch_size'"),
        ("quickstart --learning_rate 1", "did you mean 'optimizer.learning_rate'"),
        ("quickstart --steps many", "steps must be int"),
        ("quickstart --steps 2.5", "steps must be int"),
        ("quickstart --seed null", "seed must be int"),
        ("quickstart --batch_ramp {2:}", "batch_ramp must be dict"),
        ("quickstart --steps 0", "steps must be positive"),
        ("quickstart --steps", "--steps needs a value"),
        ("quickstart --loss.kind hinge", "sigmoid"),
        ("quickstart --data.templates photo", "each template needs {}"),
        ("quickstart --batch_size 1", "at least 2"),
        ("quickstart --batch_size 12", "12 does not divide among 8 devices"),
        ("quickstart --compute.fsdp 3", "does not divide the 8 devices"),
        ("quickstart --model.preset huge", "choose from tiny"),
        ("quickstart --data.source missing.csv", "missing.csv"),
        ("finetune --data.source pairs.csv", "--init MODEL"),
        ("quickstrat", "neither a file nor a shipped config"),
    ],
)
def test_mistakes_end_in_one_line(arguments, message, tmp_path, capsys):
    assert main(["train", "--workdir", str(tmp_path), *arguments.split()]) == 1
    lines = capsys.readouterr().err.splitlines()
    (line,) = (line for line in lines if not line.startswith("Reading "))
    assert message in line
