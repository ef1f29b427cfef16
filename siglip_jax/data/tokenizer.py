"""Strings to token ids."""

import re
import string
from collections.abc import Iterable, Sequence

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from siglip_jax.errors import UserError

PAD, END = "<pad>", "</s>"
PUNCTUATION = f"[{re.escape(string.punctuation)}]"
# The backend splits a whole text before it drops any token, at hundreds of bytes a character.
# So it is given no more than this many characters for each token, or READ_AT_LEAST.
READ_FOR_A_TOKEN, READ_AT_LEAST = 100, 10_000
CHUNK = 4096  # texts whose encodings are held at a time


class Tokenizer:
    """Rows of exactly `length` ids: the text, cut to fit, then the end token, then padding.

    `backend` does all of that and the lower-casing itself, so its JSON treats text the same
    wherever it is opened. Calls are thread-safe.

    Attributes:
        strips_prompts: Whether zero-shot prompts lose their punctuation, as they did when the
            released models were evaluated. A model trained here sees prompts as it saw captions.
    """

    def __init__(self, backend: tokenizers.Tokenizer, *, strips_prompts: bool = False):
        assert backend.truncation, "call fix_length first"
        assert backend.padding
        backend.encode_special_tokens = True  # "</s>" in a caption is text
        self.backend = backend
        self.strips_prompts = strips_prompts
        self.length: int = backend.truncation["max_length"]
        self.vocab_size: int = backend.get_vocab_size()
        self.end_token: str = backend.encode("").tokens[0]
        self.pad_token: str = backend.padding["pad_token"]

    def __call__(self, texts: Sequence[str], *, prompts: bool = False) -> np.ndarray:
        """int32 [len(texts), length]."""
        rows = [encoding.ids for encoding in self._encode(texts, prompts)]
        return np.array(rows, np.int32).reshape(-1, self.length)

    def truncated(self, texts: Sequence[str]) -> np.ndarray:
        """Which of `texts` are too long to fit."""
        chunks = (texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK))
        rows = (row for chunk in chunks for row in self._encode(chunk))
        pairs, read = zip(texts, rows, strict=True), _characters_read(self.length)
        return np.array([len(text) > read or bool(row.overflowing) for text, row in pairs], bool)

    def with_length(self, length: int) -> "Tokenizer":
        if length == self.length:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        fix_length(backend, length, end=self.end_token, pad=self.pad_token)
        return Tokenizer(backend, strips_prompts=self.strips_prompts)

    def __setstate__(self, state: dict) -> None:
        self.__dict__ = state
        self.backend.encode_special_tokens = True  # the backend does not pickle it

    def _encode(self, texts: Sequence[str], prompts: bool = False) -> list[tokenizers.Encoding]:
        if isinstance(texts, str):
            raise UserError("texts must be a list of strings; put a single text in a list")
        read = _characters_read(self.length)
        try:
            texts = [text[:read] if isinstance(text, str) else text for text in texts]
            if prompts and self.strips_prompts:
                texts = [_canonical_prompt(text) for text in texts]
            return self.backend.encode_batch_fast(texts)
        except TypeError as error:
            raise UserError("every text must be a string of valid Unicode") from error


def _characters_read(length: int) -> int:
    return max(READ_AT_LEAST, READ_FOR_A_TOKEN * length)


def _canonical_prompt(text: str) -> str:
    return " ".join(re.sub(PUNCTUATION, "", text.replace("_", " ")).split())


def fix_length(backend: tokenizers.Tokenizer, length: int, *, end: str, pad: str) -> None:
    """Make `backend` add the `end` token, which survives truncation, and pad on the right."""
    if length < 2:
        raise UserError(f"text length is {length}; it takes 2 to hold a word and the end token")
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", end], special_tokens=[(end, backend.token_to_id(end))]
    )
    backend.enable_truncation(length)
    backend.enable_padding(length=length, pad_id=backend.token_to_id(pad), pad_token=pad)


def lower_case() -> list[normalizers.Normalizer]:
    """Python's `str.lower`: `Lowercase` alone misses that a word's last Σ becomes ς."""
    final_sigma = Regex(r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})")
    return [normalizers.Replace(final_sigma, "ς"), normalizers.Lowercase()]


def single_spaces() -> list[normalizers.Normalizer]:
    return [normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "), normalizers.Strip()]


def train_tokenizer(texts: Iterable[str], vocab_size: int, length: int) -> Tokenizer:
    """A lower-casing byte-level BPE of at most `vocab_size` tokens, which can spell any text."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (smallest := len(alphabet) + 2):
        raise UserError(f"vocab_size is {vocab_size}; it takes {smallest} to spell every text")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), *lower_case(), *single_spaces()])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[PAD, END],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    read = _characters_read(length)
    backend.train_from_iterator((text[:read] for text in texts), trainer)
    fix_length(backend, length, end=END, pad=PAD)
    return Tokenizer(backend)
