"""`Cat`, `cat` and `cat.` in a column of labels are one class, but `K` and `k` are two."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping

from siglip_jax.data.records import some_of

MOST_SHOWN = 100  # respellings in a description


def respellings(counts: Mapping[str, int]) -> dict[str, str]:
    """For each label that was typed carelessly, the commonest spelling of its class."""
    plain = {label: _plain(label) for label in counts}
    key = plain if _case_has_meaning(plain.values()) else {a: b.lower() for a, b in plain.items()}
    ordered = sorted(counts, key=lambda one: (-counts[one], one != plain[one].lower()))
    groups = _grouped(filter(_is_word, ordered), key.__getitem__)
    return {label: usual for usual, *others in groups for label in others}


def describe_respellings(spellings: Mapping[str, str]) -> str:
    shown = [f"{label!r:.40} as {usual!r:.40}" for label, usual in spellings.items()]
    return f" (read {some_of(shown, MOST_SHOWN)})" if shown else ""


def _case_has_meaning(labels: Iterable[str]) -> bool:
    """It has if letters or codes come in both cases, or most labels do: `Alpha`, `alpha`, ..."""
    groups = _grouped(set(labels), str.lower)
    paired = [group[0] for group in groups if group[1:]]
    return not all(map(_is_word, paired)) or len(paired) > max(2, len(groups) / 2)


def _grouped(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for label in labels:
        groups[key(label)].append(label)
    return list(groups.values())


def _is_word(label: str) -> bool:
    return bool(re.search(r"[^\W\d_]{3}", unicodedata.normalize("NFC", label)))


def _plain(label: str) -> str:
    words = unicodedata.normalize("NFKC", label).replace("_", " ").split()
    return " ".join(words).rstrip(".\0") or label
