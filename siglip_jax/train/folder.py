"""A run folder's own files, and the rule for which runs may continue in it."""

import dataclasses
from typing import Any

from etils import epath

from siglip_jax.checkpoints.files import check_version, read_json, replace_file, write_json
from siglip_jax.checkpoints.runs import latest_step
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.errors import UserError
from siglip_jax.train.config import TrainConfig
from siglip_jax.train.config_file import flatten, load_config, to_yaml

FORMAT_VERSION = 1

# Keys, and sections, that may change when a run resumes. The sources may move too: what they hold
# is compared instead.
ADJUSTABLE = (
    *("steps", "epochs", "batch_size", "batch_ramp", "micro_batch_size", "cache_images"),
    *("log_every", "checkpoint_every", "keep_checkpoints", "eval_every", "eval_limit"),
    *("profile_steps", "cluster."),
    *("compute.remat", "compute.unroll", "compute.fsdp", "compute.peak_tflops"),
    *(
        "data.source",
        "data.eval_source",
        "data.image_root",
        "data.tfds_dir",
        "data.workers",
        "data.max_skip_rate",
    ),
)
# Of those, the ones whose change would make a finished run's scores mislead.
SCORED = ("batch_size", "batch_ramp", "eval_limit", "data.eval_source")


class RunFolder:
    def __init__(self, path: epath.PathLike):
        self.path = epath.Path(path)
        self.identity = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.scores = self.path / "eval.json"
        self.scores_before = self.path / "eval_before.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.image_cache = self.path / "image_cache.safetensors"

    def resume_step(self, config: TrainConfig, data: str) -> int:
        """The step of the latest checkpoint, or 0. Refuses a folder that holds anything else."""
        if not self.identity.exists():
            self._refuse_foreign_files()
            return 0
        identity = read_json(self.identity)
        check_version(self.identity, identity, FORMAT_VERSION)
        step = latest_step(self.path) or 0
        if not step and not (self.metrics.exists() and self.metrics.read_bytes()):
            return 0  # That run never made a step, so there is nothing to lose.
        previous = load_config(self.config)
        stored, wanted = _fixed_settings(previous), _fixed_settings(config)
        changes = [f"{k} was {v!r}, now {wanted[k]!r}" for k, v in stored.items() if v != wanted[k]]
        if not changes and identity["data"] != data:
            changes.append("its training pairs were different")
        if step > (config.steps or 0):
            changes.append(f"it has already made {step} steps")
        if step == config.steps and self.report.exists():
            before, now = (flatten(dataclasses.asdict(c)) for c in (previous, config))
            changes += [f"it finished with {k} {before[k]}" for k in SCORED if before[k] != now[k]]
        if changes:
            raise UserError(
                f"{self.path} holds a different run ({'; '.join(changes)}): use another "
                f"--workdir, with --init {self.path} to build on its model"
            )
        return step

    def create(self, data: str, spec: ModelSpec) -> None:
        write_json(self.identity, {"format_version": FORMAT_VERSION, "data": data})
        spec.save(self.path)
        self.scores_before.unlink(missing_ok=True)
        self.image_cache.unlink(missing_ok=True)

    def begin(self, config: TrainConfig) -> None:
        """Records the config that is about to train, and drops the results that it will outdate."""
        replace_file(self.config, to_yaml(config).encode())
        self.report.unlink(missing_ok=True)
        self.scores.unlink(missing_ok=True)

    def _refuse_foreign_files(self) -> None:
        ours = [path for path in vars(self).values() if path != self.path]
        ours += [self.path / name for name in ("checkpoints", "model.json", "tokenizer.json")]
        if taken := [path.name for path in ours if path.exists()]:
            raise UserError(
                f"{self.path} is not a run folder, and training would overwrite its {taken[0]}: "
                "use another --workdir"
            )


def _fixed_settings(config: TrainConfig) -> dict[str, Any]:
    settings = flatten(dataclasses.asdict(config))
    return {key: value for key, value in settings.items() if not key.startswith(ADJUSTABLE)}
