"""Give labels their class names, in the same way for every format."""

import dataclasses
import decimal
import functools
import re
from collections.abc import Collection, Iterable, Sequence

from siglip_jax.errors import UserError

WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0+)?")  # 7, 07, 7.0, or a spreadsheet's 7,0
SCIENTIFIC = re.compile(r"(?i)[+-]?\d(?:\.\d{1,30})?e[+-][01]?\d")  # as `np.savetxt` writes
NO_NUMBER = frozenset({"nan", "na", "<na>", "n/a", "#n/a", "null"})  # a gap among numbers
# How many of a stream's labels are read to learn how they are numbered.
LEAST_PROBE, MOST_PROBE = 256, 20_000


@dataclasses.dataclass(frozen=True)
class Labels:
    """What a source, or one split of it, says about its classes."""

    values: Collection[str] = ()  # the different labels, as they are written
    names: Sequence[str] = ()  # its own list of names, which labels index from 0
    are_names: bool = False  # even a number is a name, as on a folder

    @functools.cached_property
    def numeric(self) -> bool:
        words = {value.lower() for value in self.values if whole_number(value) is None}
        only_gaps = words <= NO_NUMBER and len(words) < len(self.values) and not self.are_names
        return not words or only_gaps


@dataclasses.dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    label_of: dict[str | int, int]  # a value as it is written, or its number: an index of `names`

    def label(self, value: str | int | None) -> int | None:
        if isinstance(value, str) and value not in self.label_of:
            value = whole_number(value)
        return None if value is None else self.label_of.get(value)


def whole_number(value: str) -> int | None:
    if match := WHOLE_NUMBER.fullmatch(value):
        return int(match[1])
    if SCIENTIFIC.fullmatch(value) and (number := decimal.Decimal(value)) == int(number):
        return int(number)
    return None


def find_classes(
    source: str, own: Labels, splits: Sequence[Labels], given: Sequence[str] | None
) -> Classes:
    """One list of classes for all `splits`, of which the training split comes first.

    `given` is the `class_names` option: names in label order, or `LABEL=NAME` for each.
    """
    if pairs := _pairs(given):
        label_of: dict[str | int, int] = {}
        for label, value in enumerate(pairs):
            number = own.names.index(value) if value in own.names else whole_number(value)
            label_of[number if own.numeric and number is not None else value] = label
        return Classes(tuple(pairs.values()), label_of)
    if own.names and own.numeric:
        return _listed(source, own.names, given)
    if own.numeric:
        values = {value for split in (own, *splits) if split.numeric for value in split.values}
        return _numbered(source, values, own.are_names, given)
    return _worded(source, own, [split for split in splits if not split.numeric], given)


def probe_labels(values: Iterable[str | None], given: Sequence[str] | None) -> Labels:
    """The labels at the start of a stream, up to one that shows where their numbers begin."""
    found, is_clear, numbered = set[str](), not given or bool(_pairs(given)), False
    for count, value in enumerate(values, start=1):
        if value:
            found.add(value)
            if (number := whole_number(value)) is not None and number >= 0:
                is_clear, numbered = is_clear or not 0 < number < len(given or ()), True
        if count >= (MOST_PROBE if numbered and not is_clear else LEAST_PROBE):
            break
    return Labels(found)


def _pairs(given: Sequence[str] | None) -> dict[str, str] | None:
    parts = [name.partition("=") for name in given or ()]
    pairs = {value.strip(): name.strip() for value, _, name in parts if value and name}
    return pairs if len(pairs) == len(parts) else None


def _listed(source: str, names: Sequence[str], given: Sequence[str] | None) -> Classes:
    if given and len(given) != len(names):
        raise _miscounted(source, len(names), len(given))
    if given and all(map(str.isdecimal, names)):
        _require_one_order(source, names)
    elif given:
        given = _matched_by_name(names, given) or given
    numbers = range(len(names))
    return Classes(tuple(given or map(_spaced, names)), {number: number for number in numbers})


def _numbered(
    source: str, values: Collection[str], are_names: bool, given: Sequence[str] | None
) -> Classes:
    spelt = {n: value for value in sorted(values) if (n := whole_number(value)) is not None}
    numbers = sorted(spelt)
    if not given and not are_names:
        raise UserError(
            f"{source} has numbers as labels, and no captions or class names: "
            "set class_names, or text_column if another column holds captions"
        )
    order = _numbering(source, numbers, len(given)) if given else numbers
    names = tuple(given or map(spelt.__getitem__, numbers))
    return Classes(names, {number: label for label, number in enumerate(order)})


def _numbering(source: str, found: list[int], count: int) -> Sequence[int]:
    """The number that each of `count` names stands for. A negative one usually means "no label"."""
    numbers = [number for number in found if number >= 0]
    if len(numbers) == count:
        return numbers
    least, most = min(numbers, default=0), max(numbers, default=0)
    if len(found) != count:  # Otherwise -1, 0 and 1 may be three classes.
        if least > 0 and most == count:
            return range(1, count + 1)
        if most < count and (least != 1 or most == 1):
            return range(count)
    raise UserError(
        f"{source} has {len(found)} different labels from {found[0]} to {found[-1]}, and "
        f"class_names lists {count}, so which name is whose is unclear: {_advice(str(found[0]))}"
    )


def _worded(
    source: str, own: Labels, splits: Sequence[Labels], given: Sequence[str] | None
) -> Classes:
    """Classes that the training split lacks come last, so that they move none of its labels."""
    first = sorted(splits[0].values if splits else ())
    known = {_plain(value): label for label, value in enumerate(first)}
    if known.keys().isdisjoint(map(_plain, own.values)):  # as in few-shot sets: another task
        first, splits = sorted(own.values), []
        known = {_plain(value): label for label, value in enumerate(first)}
    related = [split for split in splits if not known.keys().isdisjoint(map(_plain, split.values))]
    values, label_of = list(first), {value: label for label, value in enumerate(first)}
    for value in sorted({value for split in related for value in split.values} - set(first)):
        label_of[value] = known.setdefault(_plain(value), len(values))
        values += [value] if label_of[value] == len(values) else []
    names = list(map(_spaced, values))
    if given:
        lists = (sorted(values), first, sorted(own.values))
        named = next((one for one in lists if len(one) == len(given)), None)
        if named is None:
            raise _miscounted(source, len(values), len(given))
        if not (matched := _matched_by_name(named, given)):
            _require_one_order(source, named)
        for value, name in zip(named, matched or given, strict=True):
            names[label_of[value]] = name
    return Classes(tuple(names), dict(label_of.items()))


def _matched_by_name(values: Sequence[str], given: Sequence[str]) -> list[str] | None:
    """The names in the order of `values`, if they are those same words in any order."""
    for spelling in (_spaced, _plain):
        names = {spelling(name): name for name in given}
        if sorted(names) == sorted(map(spelling, values)):
            return [names[spelling(value)] for value in values]
    return None


def _require_one_order(source: str, values: Sequence[str]) -> None:
    """Programs sort `c10` before `c2` and `Bee` before `ant`, and people the other way round."""

    def natural(value: str) -> str:
        return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(20), value.casefold())

    for value, other in zip(values, sorted(values, key=natural), strict=True):
        if value != other:
            raise UserError(
                f"{source}: class_names may list {value!r} before {other!r} or after it: "
                + _advice(value)
            )


def _advice(value: str) -> str:
    return f"write each of class_names as LABEL=NAME, such as {value + '=cat'!r}"


def _miscounted(source: str, classes: int, names: int) -> UserError:
    return UserError(f"{source} has {classes} classes, but class_names lists {names}")


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _plain(name: str) -> str:
    return _spaced(name).casefold()
