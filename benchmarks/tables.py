"""A benchmark's standard output: the Markdown that `suite.py` puts into docs/performance.md."""

import statistics


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def figure(value):
    """To three significant digits, or whole."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(values, unit=1):
    """The median and the range."""
    middle, low, high = (figure(unit * f(values)) for f in (statistics.median, min, max))
    return f"{middle} ({low}–{high})"


def targets(*goals):
    """Prints (name, value, "≤" or "≥", limit) rows. Returns the exit code: 1 if one is missed."""
    header("Target", "Measured", "Limit", "Result")
    missed = False
    for name, value, relation, limit in goals:
        met = {"≤": value <= limit, "≥": value >= limit}[relation]
        row(name, figure(value), f"{relation} {limit:g}", "met" if met else "**missed**")
        missed |= not met
    return int(missed)
