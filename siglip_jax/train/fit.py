"""A training run from config to report."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from siglip_jax.checkpoints.files import read_json, write_json
from siglip_jax.checkpoints.runs import latest_step, set_aside_damaged
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.checkpoints.spec import ModelSpec
from siglip_jax.data.batches import require_usable_pair
from siglip_jax.data.sources import Source
from siglip_jax.errors import UserError
from siglip_jax.evaluation.evaluate import Evaluation
from siglip_jax.evaluation.scores import Scores, flattened
from siglip_jax.sharding import failing_together, gather_json, training_mesh
from siglip_jax.storage import Path, PathLike
from siglip_jax.storage.lock import sole_writer
from siglip_jax.storage.writing import replace_file
from siglip_jax.train.feed import image_cache
from siglip_jax.train.feed.batch import Batch
from siglip_jax.train.cluster import is_lead_host, join_cluster, on_lead_host
from siglip_jax.train.config.schema import ClusterConfig, TrainConfig
from siglip_jax.train.config_file import to_yaml
from siglip_jax.train.feed.feed import BadData, Feed
from siglip_jax.train.folder.folder import Launch, RunFolder
from siglip_jax.train.folder.inputs import Inputs
from siglip_jax.train.loop import Run, run_steps
from siglip_jax.train.hooks.metrics_file import MetricsLog, scored_rows
from siglip_jax.train.networks.choice import starting_model
from siglip_jax.train.objective import Metrics
from siglip_jax.train.plan import Plan
from siglip_jax.train.policies import Policies
from siglip_jax.train.hooks.profiling import Profiler
from siglip_jax.train.hooks.progress import ProgressBar
from siglip_jax.train.hooks.recorder import Recorder
from siglip_jax.train.folder.report import write_report
from siglip_jax.train.saving import restore_run, save_run
from siglip_jax.train.scoring import Scorer
from siglip_jax.train.state import create_state
from siglip_jax.workers.pool import WorkersLost, worker_pool

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    step: int
    scores: Scores | None = None  # None if a SIGTERM stopped the run
    scores_before: Scores | None = None  # of the `init` model


def train(config: TrainConfig, workdir: PathLike, *, accept_changes: bool = False) -> Outcome:
    """Trains in `workdir`, or resumes the run that is there. Every host must call it.

    With `accept_changes`, it resumes even if the data or a starting model has been replaced.
    """
    join_cluster(config.cluster)
    folder = RunFolder(workdir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(worker_pool(config.data.workers))  # for evaluation too
        with failing_together():
            config = folder.as_begun(config)
            inputs = Inputs(config)
            for source in inputs.sources.evaluated:
                require_usable_pair(source)  # now, rather than after the last step
            check_lock = stack.enter_context(sole_writer(folder.path)) if is_lead_host() else None
        with failing_together():  # Only now has any earlier trainer finished writing.
            launch = folder.launch(config, inputs, accept_changes)
            config, step, source = launch.config, launch.step, launch.splits.train
            spec, given = (ModelSpec.load(workdir), {}) if step else starting_model(config, source)
            plan = _plan(config, spec, source)
        _check_hosts_agree(launch, inputs)
        if step:
            on_lead_host(set_aside_damaged, folder.path)
            step = gather_json(latest_step(folder.path))[0]
        if gather_json(folder.is_finished(config, step) and not launch.outdated)[0]:
            return _outcome(folder, step)

        if summary := launch.splits.division.describe():
            logger.info(summary)
        scorer = Scorer(plan, spec, launch.splits)
        if step == 0:
            on_lead_host(folder.create, inputs, spec)
        before = _scores_before_again(folder, scorer, inputs) if step and launch.outdated else None
        with Checkpoints(folder.path, config.keep_checkpoints) as checkpoints:
            if step:
                logger.info("Resuming from step %d", step)
                run, positions = restore_run(checkpoints, plan, step)
            else:
                run, positions = Run(create_state(plan, given)), None
            del given  # a second copy of the weights
            if step < plan.steps:
                with (
                    _awaiting_mended_data(folder),
                    Feed(plan, spec, source, step, positions) as feed,
                ):
                    on_lead_host(folder.begin, launch, inputs, before)
                    _prepare(folder, scorer, run, feed, launch.mended)
                    _train(folder, scorer, run, feed, checkpoints, check_lock)
            else:  # Only the evaluation is left.
                on_lead_host(folder.begin, launch, inputs, before)
        if run.step < plan.steps:
            return Outcome(run.step)
        logger.info("Evaluating")
        on_lead_host(_write_results, folder, scorer.evaluate(run, samples=True))
        return _outcome(folder, run.step)


def _plan(config: TrainConfig, spec: ModelSpec, source: Source) -> Plan:
    cache_bytes = 4 * spec.config.width * (source.size or math.inf)
    cached = image_cache.may_cache(config) and cache_bytes <= image_cache.MAX_BYTES
    return Plan(config, spec.config, training_mesh(config.compute.fsdp), cached_images=cached)


def _check_hosts_agree(launch: Launch, inputs: Inputs) -> None:
    mine = {
        "config": to_yaml(dataclasses.replace(launch.config, cluster=ClusterConfig())),
        "training pairs": inputs.data,
        "held-out pictures": sum(launch.splits.division.withheld),
        "run folder": [launch.step, launch.mended, launch.outdated],
    }
    lead, *others = gather_json(mine)
    for host, theirs in enumerate(others, 1):
        if differing := [name for name in lead if theirs[name] != lead[name]]:
            raise UserError(f"hosts 0 and {host} do not see the same {differing[0]}")


def _scores_before_again(folder: RunFolder, scorer: Scorer, inputs: Inputs) -> Scores | None:
    """The `init` model's, on today's pairs; or None if it is no longer the one that was scored."""
    config, given = scorer.plan.config, None
    if folder.scores_before.exists() and folder.began_with(inputs):
        with contextlib.suppress(UserError):
            given = starting_model(config, scorer.splits.train)[1]
    if not all(gather_json(given is not None)):
        return None
    logger.info("Evaluating %s again, since the evaluation pairs have changed", config.init)
    return scorer.evaluate(Run(create_state(scorer.plan, given or {}))).scores


@contextlib.contextmanager
def _awaiting_mended_data(folder: RunFolder) -> Iterator[None]:
    """A run that asks for its data to be mended must take it when it has been."""
    try:
        yield
    except BadData as error:
        replace_file(folder.data_error, f"{error}\n".encode(errors="replace"))
        raise


def _prepare(folder: RunFolder, scorer: Scorer, run: Run, feed: Feed, mended: bool) -> None:
    """The work on the `init` model that comes before the first step."""
    config = scorer.plan.config
    if run.step == 0 and config.init and config.init_text:
        logger.info("Evaluating %s", config.init)
        on_lead_host(write_json, folder.scores_before, scorer.evaluate(run).scores)
    if scorer.plan.cached_images:
        model, source = scorer.model(run), scorer.splits.train
        feed.cache = image_cache.current_cache(folder.image_cache, model, source, mended=mended)


def _train(
    folder: RunFolder,
    scorer: Scorer,
    run: Run,
    feed: Feed,
    checkpoints: Checkpoints,
    check_lock: Callable[[], None] | None,
) -> None:
    plan, config = scorer.plan, scorer.plan.config
    log = on_lead_host(MetricsLog, folder, run.step)
    policies = Policies(plan)

    unsaved: Batch | None = None  # the last step's batch, unless that step has been saved

    def save(run: Run, batch: Batch, metrics: Metrics) -> None:
        nonlocal unsaved
        unsaved = batch
        if run.ending or run.step % config.checkpoint_every == 0:
            unsaved = None
            if check_lock:
                check_lock()
            recorder.flush()  # A resumed run will not pass these steps again.
            run.state = policies.before_saving(run.state, batch)
            save_run(checkpoints, run, feed.positions())
        if run.ending:
            checkpoints.wait()  # here, where signals are still put off
            logger.info("Saved at step %d", run.step)

    with ProgressBar(run.step, plan.steps, visible=is_lead_host()) as bar:
        recorder = Recorder(
            plan, feed, log, bar, lambda run: flattened(scorer.evaluate(run).scores)
        )
        profiler = Profiler(folder.tensorboard, run.step, config.profile_steps)
        try:
            run_steps(plan, run, feed, policies, [recorder, profiler, save])
        except (BadData, WorkersLost):
            if unsaved and jax.process_count() == 1:  # Other hosts would be in the next step.
                run.ending = True
                save(run, unsaved, {})
            raise


def _write_results(folder: RunFolder, evaluation: Evaluation) -> None:
    write_json(folder.scores, evaluation.scores)
    write_report(  # Last, since it marks the run as finished.
        folder.report,
        title=folder.path.resolve().name,
        config_yaml=folder.config.read_text(),
        metrics=scored_rows(folder),
        evaluation=evaluation,
        before=_read_if_there(folder.scores_before),
    )


def _outcome(folder: RunFolder, step: int) -> Outcome:
    return Outcome(step, read_json(folder.scores), _read_if_there(folder.scores_before))


def _read_if_there(path: Path) -> Scores | None:
    return read_json(path) if path.exists() else None
