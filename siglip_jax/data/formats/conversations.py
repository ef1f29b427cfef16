"""Captions from conversations about a picture, as LLaVA and its successors store them.

The caption is the first answer, if a description was asked for: the answer to "Is the bus red?"
is none.
"""

import collections
import functools
import re
from collections.abc import Sequence
from typing import Any

from siglip_jax.data.config import SourceOptions
from siglip_jax.data.formats.columns import CONVERSATION_NAMES, find_position

ANSWERERS = ("gpt", "assistant", "model", "bot")
ASKERS = ("human", "user")
PLACEHOLDER = re.compile(r"<image>|<img>[^<]*</img>")
ASKS_FOR_DESCRIPTION = re.compile(r"describ|descript|caption|summar|elaborat")
ASKS_FOR_DETAIL = re.compile(
    r"\bregion\b|bounding box|answer (with|the question)|^which\b"
    r"|(?<!\S)\(?a[.):]\s[\s\S]*\s\(?b[.):]\s|\b(options|choices):"  # multiple choice
)
QUESTION = re.compile(
    r"[?\uff1f]|^(what|where|when|who|why|how|is|are|does|do"
    r"|count|name|identify|find|locate|read|transcribe|solve|choose|select)\b"
)
BARE_ANSWER = re.compile(r"(?i)\W*([a-z]|yes|no|\d[\d.,]*)\W*")
# A question made of these alone could be asked of any picture: "What is in the photo?"
GENERAL_WORDS = (
    "a about are can content contents depict depicted do does elements going happening here image "
    "in is it key main me of on photo photograph picture please s scene see show shown shows "
    "snapshot tell that the there think this what you"
)
OTHER_QUESTION = "that ask for no description"
PICTURE = "<picture>"  # a key that no row has


def find_conversation(
    rows: Sequence[dict[str, Any]], keys: Sequence[str], options: SourceOptions
) -> str | None:
    """Which of `keys` holds the rows' turns, if any does."""
    wanted = [options.text_column] if options.text_column else CONVERSATION_NAMES
    for key in filter(keys.__contains__, wanted):
        first = next((row for row in rows if row.get(key)), {})
        if any(speaker in ANSWERERS + ASKERS for speaker, _ in _turns(first, key)):
            return key
    return None


def pairs_of(
    rows: Sequence[dict[str, Any]], key: str, options: SourceOptions, path: str
) -> tuple[list[dict[str, Any]], collections.Counter[str]]:
    """Rows with a `PICTURE`, and a caption under `key`; and how many others, for each reason."""

    @functools.cache
    def image_key(keys: tuple[str, ...]) -> str | None:
        if options.image_column:  # which rows of text alone lack
            return options.image_column
        position = find_position(keys, "image_column", None, path)
        return None if position is None else keys[position]

    pairs, left_out = [], collections.Counter[str]()
    for row in rows:
        turns = _turns(row, key)
        named = row.get(image_key(tuple(row)) or "") or _pictures_within(turns)
        pictures = named if isinstance(named, list) else [named]
        question, answer = (_first_words(turns, speakers) for speakers in (ASKERS, ANSWERERS))
        if len(pictures) != 1:
            left_out["about several pictures" if pictures else "without a picture"] += 1
        elif not (options.text_column or _is_description(question[:1000], answer)):
            left_out[OTHER_QUESTION] += 1
        else:
            pairs.append(row | {PICTURE: pictures[0], key: answer})
    return pairs, left_out


def _turns(row: dict[str, Any], key: str) -> list[tuple[str, Any]]:
    """Who speaks, and what: a text, or a list of parts."""
    turns = row.get(key)
    return [
        (
            str(turn.get("from") or turn.get("role")).lower(),
            turn.get("value") or turn.get("content"),
        )
        for turn in (turns if isinstance(turns, list) else ())
        if isinstance(turn, dict)
    ]


def _parts(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"text": part} for part in parts]


def _first_words(turns: Sequence[tuple[str, Any]], speakers: Sequence[str]) -> str:
    content = next((content for speaker, content in turns if speaker in speakers), None)
    texts = [str(part["text"]) for part in _parts(content) if part.get("text")]
    return PLACEHOLDER.sub("", " ".join(texts)).strip()


def _pictures_within(turns: Sequence[tuple[str, Any]]) -> list[Any]:
    """Those that OpenAI's and Qwen's formats name inside a turn."""
    pictures = []
    for part in (part for _, content in turns for part in _parts(content)):
        if named := part.get("image") or part.get("image_url"):
            url = named.get("url") if isinstance(named, dict) else named
            pictures.append(url.removeprefix("file://") if isinstance(url, str) else named)
        elif isinstance(part.get("text"), str):
            pictures += re.findall(r"<img>([^<]+)</img>", part["text"])
    return pictures


def _is_description(question: str, answer: str) -> bool:
    """A request that names no description may be in any language. Its answer tells."""
    asks = _asks_for_description(question)
    return not BARE_ANSWER.fullmatch(answer[:100]) if asks is None else asks


@functools.lru_cache(1000)  # a dataset of captions has a dozen ways to ask
def _asks_for_description(question: str) -> bool | None:
    question = question.lower()
    if ASKS_FOR_DETAIL.search(question):
        return False
    if ASKS_FOR_DESCRIPTION.search(question):
        return True
    if not QUESTION.search(question):
        return None
    return set(re.findall(r"\w+", question)) <= set(GENERAL_WORDS.split())
