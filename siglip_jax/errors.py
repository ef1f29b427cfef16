"""Why a command fails: through a mistake that the user can mend, or through something else."""

import errno
import importlib.util

# A missing or forbidden path, or a full disk, will be the same at the next attempt.
LASTING_FAULTS = {
    *(errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY, errno.ELOOP),
    *(errno.ENAMETOOLONG, errno.EINVAL, errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
}


class UserError(ValueError):
    """Bad input. The command line prints the message as one line, without a traceback."""


class Outage(Exception):
    """Storage, a server or another host has failed, and a later attempt may succeed.

    It is no `OSError`, which readers would take for a fault of the file.
    """


def is_mistake(error: BaseException) -> bool:
    """Whether the same command would only fail again."""
    return isinstance(error, UserError) or getattr(error, "errno", None) in LASTING_FAULTS


def explain_missing_module(error: Exception) -> Exception:
    """A `UserError` in place of the failed import in an installation that has only JAX."""
    if isinstance(error, ModuleNotFoundError) and not importlib.util.find_spec("flax"):
        return UserError(
            f"{error.name} is not installed, and only siglip_jax.losses works with JAX alone; "
            "for the rest, run `pip install .` without --no-deps"
        )
    return error


def require(holds: object, message: str) -> None:
    if not holds:
        raise UserError(message)
