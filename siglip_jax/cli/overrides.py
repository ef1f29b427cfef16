"""`--any.config.key VALUE`, for the commands that take a config."""

import argparse

from siglip_jax.errors import UserError


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: list[str], own_options: tuple[str, ...]
) -> tuple[argparse.Namespace, dict[str, str]]:
    """The command's own arguments, and every other `--key value` or `--key=value`."""
    parser.usage = "%(prog)s CONFIG [--workdir DIR] [--any.config.key VALUE ...]"
    parser.epilog = "Any config key can be set too, as in --optimizer.learning_rate 3e-4."
    own, overrides = [], {}
    words = iter(argv)
    for word in words:
        key, has_value, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or key in ("help", *own_options):
            own.append(word)
            continue
        value = value if has_value else next(words, "--")
        if value.startswith("--") and not has_value:
            raise UserError(f"--{key} needs a value")
        overrides[key] = value
    return parser.parse_args(own), overrides
