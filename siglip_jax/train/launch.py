"""One launch of a run: its inputs, checked against its folder, and its first state."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax

from siglip_jax.checkpoints.files import write_json
from siglip_jax.checkpoints.runs import latest_step, set_aside_damaged
from siglip_jax.checkpoints.saving import Checkpoints
from siglip_jax.data.arrays import Ready
from siglip_jax.errors import UserError
from siglip_jax.evaluation.scores import Scores
from siglip_jax.sharding import failing_together, gather_json, training_mesh
from siglip_jax.storage.lock import sole_writer
from siglip_jax.storage.writing import replace_file
from siglip_jax.train.cluster import is_lead_host, on_lead_host
from siglip_jax.train.config.arguments import Arguments
from siglip_jax.train.config.schema import ClusterConfig
from siglip_jax.train.config.user_optimizer import program_digest
from siglip_jax.train.config_file import to_yaml
from siglip_jax.train.feed.feed import BadData, Feed
from siglip_jax.train.feed.image_cache import current_cache, may_cache
from siglip_jax.train.folder.folder import RunFolder
from siglip_jax.train.folder.resuming import as_begun, assess, is_finished, refuse_replaced
from siglip_jax.train.hooks.checkpoints import restore
from siglip_jax.train.hooks.evaluation import Evaluator
from siglip_jax.train.hooks.hook import Hook, Run
from siglip_jax.train.plan import Plan
from siglip_jax.train.state import abstract_state, create_state

logger = logging.getLogger(__name__)


class Launch:
    """Every host must make the same calls. Nothing is written before `first_state`."""

    def __init__(
        self,
        arguments: Arguments,
        folder: RunFolder,
        accept_changes: bool,
        stack: contextlib.ExitStack,
    ):
        """`stack` is to release the folder's lock, and to close the checkpoints and the hooks."""
        self.folder, self._start, self._stack = folder, arguments.start, stack
        self.check_lock: Callable[[], None] | None = None
        self._positions: list[Any] | None = None  # where each host stood in the data
        digest = self._start.digest()
        self.in_place = digest is not None
        with failing_together():
            config, self._inputs = arguments.open_inputs(as_begun(folder, arguments.config))
            if is_lead_host():
                self.check_lock = stack.enter_context(sole_writer(folder.path))
        with failing_together():  # Only now has any earlier trainer finished writing.
            self._is_own_result = digest in folder.results()
            if digest and not self._is_own_result:
                self._inputs.models["model"] = digest
            self._found = found = assess(folder, config, self._inputs, accept_changes)
            self.step, source = found.step, found.splits.train
            resuming = folder.path if self.step else None
            network, spec, self._given = self._start.open(found.config, source, resuming)
            pictures = None if isinstance(source, Ready) else source.size
            self.plan = Plan(
                found.config,
                network,
                arguments.objective,
                training_mesh(config.compute.fsdp),
                optimizer=arguments.optimizer,
                cached_images=may_cache(config, network.width, pictures),
                starts_with_bias="bias" in self._given,
            )
            self.evaluator = Evaluator(spec, found.splits)
            if arguments.optimizer:
                self._check_optimizer(accept_changes)
        self._check_hosts_agree(digest)
        if self.step:
            on_lead_host(set_aside_damaged, folder.path)
            self.step = gather_json(latest_step(folder.path))[0]
        finished = is_finished(folder, found.config, self.step) and not found.outdated
        self.is_finished: bool = gather_json(finished)[0]

    def first_state(self) -> Run:
        plan, folder = self.plan, self.folder
        self.checkpoints = Checkpoints(folder.path, plan.config.keep_checkpoints)
        self._stack.enter_context(self.checkpoints)
        if not self.is_finished and (summary := self._found.splits.division.describe()):
            logger.info(summary)
        self._before = self._scores_before_again() if self.step and self._found.outdated else None
        if not self.step:
            on_lead_host(folder.create, self._inputs, self.evaluator.spec)
            given, self._given = self._given, {}  # a second copy of the weights
            return Run(plan, folder, create_state(plan, given))
        logger.info("Resuming from step %d", self.step)
        state, progress = restore(self.checkpoints, plan, self.step)
        with failing_together():
            history = [row for row in folder.rows() if row["step"] <= self.step]
        self._positions = progress["positions"]
        return Run(plan, folder, state, self.step, history, batch_size=progress["batch_size"])

    @contextlib.contextmanager
    def open_feed(self) -> Iterator[Feed]:
        source = self._found.splits.train
        try:
            with Feed(self.plan, self.evaluator.spec, source, self._positions) as feed:
                feed.open(self.step)
                yield feed
        except BadData as error:  # A run that asks for mended data must take it when it comes.
            replace_file(self.folder.data_error, f"{error}\n".encode(errors="replace"))
            raise

    def begin(self, run: Run, feed: Feed | None) -> None:
        """Records the launch, and does the work on a trained model that precedes the first step."""
        folder, config = self.folder, self.plan.config
        on_lead_host(folder.begin, self._found, self._inputs, self._before)
        if run.step == 0 and config.init and config.init_text:
            logger.info("Evaluating %s", self._start.origin or config.init)
            on_lead_host(write_json, folder.scores_before, self.evaluator.evaluate(run).scores)
        if feed and self.plan.cached_images:
            model, source = self.evaluator.model(run), self._found.splits.train
            feed.cache = current_cache(folder.image_cache, model, source, mended=self._found.mended)

    def start_hooks(self, run: Run, hooks: list[Hook]) -> None:
        """Gives `run` those of `hooks` that belong on this host."""
        run.hooks = [hook for hook in hooks if is_lead_host() or not hook.lead_host_only]
        with failing_together():
            for hook in run.hooks:
                hook.start(run)
                self._stack.callback(hook.close)

    def hand_back(self, run: Run) -> None:
        """A model that was trained in place must be able to resume the run that changed it."""
        if self.in_place:
            self._start.update(run.state.weights)
            on_lead_host(self.folder.add_result, self._start.digest())

    def _check_optimizer(self, accept_changes: bool) -> None:
        """A longer run may well have a longer schedule, so only one of equal length is compared."""
        plan = self.plan
        versions = f"JAX {jax.__version__}, optax {optax.__version__}"
        key = f"optimizer (for {plan.steps} steps, {versions})"
        shapes = abstract_state(dataclasses.replace(plan, optimizer=optax.identity())).weights
        self._inputs.models[key] = program_digest(plan.optimizer, plan.trained(shapes))
        if not accept_changes:
            refuse_replaced(self.folder, plan.config, self._inputs)

    def _check_hosts_agree(self, digest: str | None) -> None:
        found = self._found
        mine = {
            "config": to_yaml(dataclasses.replace(found.config, cluster=ClusterConfig(), hooks=())),
            "training pairs": self._inputs.data,
            "held-out pictures": sum(found.splits.division.withheld),
            "starting weights": digest,
            "run folder": [found.step, found.mended, found.outdated],
        }
        lead, *others = gather_json(mine)
        for host, theirs in enumerate(others, 1):
            if differing := [name for name in lead if theirs[name] != lead[name]]:
                raise UserError(f"hosts 0 and {host} do not see the same {differing[0]}")

    def _scores_before_again(self) -> Scores | None:
        """The starting model's, on today's pairs; or None if that model is no longer at hand."""
        plan, folder, given = self.plan, self.folder, None
        is_at_hand = folder.began_with(self._inputs) and not self._is_own_result
        if folder.scores_before.exists() and is_at_hand:
            with contextlib.suppress(UserError):
                given = self._start.open(plan.config, self._found.splits.train).weights
        if not all(gather_json(given is not None)):
            return None
        logger.info("Evaluating the starting model again, since the evaluation pairs have changed")
        return self.evaluator.evaluate(Run(plan, folder, create_state(plan, given or {}))).scores
