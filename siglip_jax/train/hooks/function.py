"""A plain function of (step, metrics) as a hook."""

from collections.abc import Callable
from typing import Any

import numpy as np

from siglip_jax.sharding import failing_together, gather_json
from siglip_jax.train.hooks.hook import Hook, Row, Run
from siglip_jax.train.hooks.recorder import as_numbers


class FunctionHook(Hook):
    """The recorder waits for each step, so the run ends exactly where the function returns True."""

    def __init__(self, function: Callable[[int, Row], Any]):
        self._function = function

    def after_step(self, run: Run) -> bool:
        row = run.history[-1] if run.history and run.history[-1]["step"] == run.step else {}
        metrics = row | as_numbers(run.metrics)
        try:
            with failing_together():
                answer = self._function(run.step, metrics)
        except Exception as error:  # A slip in a hook should not cost the steps so far.
            run.ending, run.failure = True, error
            return False
        # A function that ends in a call, as in `lambda ...: file.write(...)`, asks for nothing.
        is_true = np.ndim(answer) == 0 and np.asarray(answer).dtype == bool and bool(answer)
        return any(gather_json(is_true))
