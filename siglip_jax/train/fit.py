"""`fit`: a training run from its arguments to its report."""

import contextlib
import logging
from typing import Any, NamedTuple

import jax

from siglip_jax.checkpoints.files import read_json
from siglip_jax.evaluation.scores import Scores
from siglip_jax.sharding import failing_together
from siglip_jax.storage import PathLike
from siglip_jax.train.cluster import join_cluster, on_lead_host
from siglip_jax.train.config.arguments import Arguments
from siglip_jax.train.feed.feed import BadData
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.folder.report import write_results
from siglip_jax.train.hooks.bias_watch import BiasWatch
from siglip_jax.train.hooks.checkpoints import Checkpointer
from siglip_jax.train.hooks.function import FunctionHook
from siglip_jax.train.hooks.hook import Hook, Run
from siglip_jax.train.hooks.metrics_file import MetricsFile
from siglip_jax.train.hooks.profiling import Profiler
from siglip_jax.train.hooks.progress import ProgressBar
from siglip_jax.train.hooks.recorder import Recorder
from siglip_jax.train.launch import Launch
from siglip_jax.train.loop import run_steps
from siglip_jax.workers.pool import WorkersLost, worker_pool

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    step: int
    scores: Scores | None = None  # None if a SIGTERM stopped the run
    scores_before: Scores | None = None  # of a model that was trained already


def fit(
    model: Any,
    data: Any,
    workdir: PathLike,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    optimizer: Any = None,
    objective: Any = None,
    hooks: Any = (),
    accept_changes: bool = False,
    **settings: Any,
) -> Outcome:
    """Trains `model` in place, or resumes the run that is in `workdir`. Every host must call it.

    Args:
        model: What `load` returns, or an NNX module with `encode_image` and `encode_text`. It may
            also be a MODEL's name or a config's `model` section; the result is then `workdir`.
        data: A SOURCE; anything with `len` and indexing whose items have an `image` and a `text`;
            or an iterator of batches, which alone cannot resume exactly. For options, give a
            config's `data` section, with any of those as its "source".
        steps: The length of the run, unless `epochs` is given.
        batch_size: Over all devices.
        optimizer: An optax optimiser, or a config's `optimizer` section.
        objective: A `Term` or a loss from `losses.pair_loss`, or a list of them. By default, the
            sigmoid loss.
        hooks: Each a `Hook`, or a `function(step, metrics)` that returns True to stop early.
        accept_changes: Resume even if the data, the starting model or the optimiser has changed.
        **settings: Any other top-level key of a config, such as `micro_batch_size=64` or
            `compute={"fsdp": 4}`. To read files and strings, a module of your own also needs
            `image_size` and a `tokenizer`.
    """
    settings |= {"steps": steps, "batch_size": batch_size, "objective": objective}
    arguments = Arguments(model, data, optimizer, hooks, settings)
    folder, config = RunFolder(workdir), arguments.config
    join_cluster(config.cluster)
    with contextlib.ExitStack() as stack:
        stack.enter_context(worker_pool(config.data.workers))  # for evaluation too
        launch = Launch(arguments, folder, accept_changes, stack)
        if launch.is_finished:
            logger.info("The run in %s has finished already", folder.path)
            if not launch.in_place:
                return _outcome(folder, launch.step)
        run = launch.first_state()
        if not launch.is_finished:
            _train(launch, run, arguments.hooks)
            if run.step < run.plan.steps and not run.stopped_early:  # A signal came.
                launch.hand_back(run)
                return Outcome(run.step)
            _report(launch, run)
        launch.hand_back(run)
        return _outcome(folder, run.step)


def _train(launch: Launch, run: Run, hooks: list[Any]) -> None:
    """Makes the steps that are left."""
    if run.step == run.plan.steps:
        launch.begin(run, None)
        launch.start_hooks(run, [hook for hook in hooks if isinstance(hook, Hook)])
        return
    with launch.open_feed() as feed:
        launch.begin(run, feed)
        saver = Checkpointer(launch.checkpoints, feed, launch.check_lock)
        has_function = not all(isinstance(hook, Hook) for hook in hooks)
        first = [Recorder(feed, waits_for_each_step=has_function), launch.evaluator, BiasWatch()]
        given = [hook if isinstance(hook, Hook) else FunctionHook(hook) for hook in hooks]
        last = [MetricsFile(), ProgressBar(), Profiler(), saver]
        launch.start_hooks(run, [*first, *given, *last])
        try:
            run_steps(run, feed)
        except (BadData, WorkersLost):
            if run.batch and jax.process_count() == 1:  # Other hosts would be in the next step.
                run.ending = True
                saver.save(run)
            raise


def _report(launch: Launch, run: Run) -> None:
    logger.info("Evaluating")
    evaluation = launch.evaluator.evaluate(run, samples=True)
    on_lead_host(write_results, run.folder, evaluation)
    with failing_together():
        for hook in run.hooks:
            hook.finish(run, evaluation.scores)


def _outcome(folder: RunFolder, step: int) -> Outcome:
    return Outcome(step, read_json(folder.scores), folder.read_scores_before())
