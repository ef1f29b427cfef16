"""What a compiled program sends between devices, read from its text."""

import collections
import math
import re
from typing import NamedTuple

OPERATIONS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
# An asynchronous collective counts where it ends, since its start lists its operands too.
COLLECTIVE = re.compile(rf" = (.*?) ({OPERATIONS})(?:-done)?\(")
ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
CALLED = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation)=%([\w.-]+)")
TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Transfer(NamedTuple):
    """One array in the result of a collective, on one device."""

    operation: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # "pred" has none
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def transfers(program: str) -> collections.Counter[Transfer]:
    """How often each is made in one run. A loop of unknown length counts once."""
    computations: dict[str, collections.Counter[Transfer]] = {}
    entry = current = collections.Counter[Transfer]()
    for line in program.splitlines():  # A computation is printed before those that call it.
        if header := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            current = computations[header[2]] = collections.Counter()
            entry = current if header[1] else entry
        elif collective := COLLECTIVE.search(line):
            for dtype, sides in ARRAY.findall(collective[1]):
                shape = tuple(map(int, re.findall(r"\d+", sides)))
                current[Transfer(collective[2], dtype, shape)] += 1
        elif not re.search(r" async-(update|done)\(", line):
            trips = int(known[1]) if (known := TRIPS.search(line)) else 1
            for name in CALLED.findall(line):
                current.update({made: n * trips for made, n in computations[name].items()})
    return entry
