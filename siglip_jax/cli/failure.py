"""How a command fails: what it prints, and the exit code by which a launcher decides."""

import sys
import traceback

from siglip_jax.cli.feedback import printable, warn
from siglip_jax.errors import Outage, UserError, explain_missing_module, is_mistake

MISTAKE = 1
TRY_AGAIN = 75  # EX_TEMPFAIL
INTERRUPTED = 130  # as a shell reports a death by SIGINT


def report_failure(command: str, error: Exception) -> int:
    """One line, unless the error is unforeseen. Returns the exit code."""
    error = explain_missing_module(error)
    if isinstance(error, UserError | OSError | Outage):
        warn(printable(f"siglip {command}: {' '.join(str(error).splitlines())}"))
    else:
        traceback.print_exception(error)
    sys.stderr.flush()
    return MISTAKE if is_mistake(error) else TRY_AGAIN
