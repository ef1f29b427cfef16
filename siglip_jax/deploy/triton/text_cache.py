"""Remembering the embeddings of the texts most recently asked for."""

import collections
from collections.abc import Sequence

import numpy as np

from siglip_jax.inference import Model

Text = tuple[str, bool]  # and whether it is a zero-shot prompt


class TextCache:
    def __init__(self, model: Model, capacity: int):
        self._model = model
        self._capacity = capacity
        self._rows: collections.OrderedDict[Text, np.ndarray] = collections.OrderedDict()

    def embed(self, texts: Sequence[Text]) -> tuple[np.ndarray, int]:
        """Unit embeddings [len(texts), d], and how many of them had to be computed."""
        missing = [text for text in dict.fromkeys(texts) if text not in self._rows]
        for prompts in (False, True):
            if strings := [string for string, is_prompt in missing if is_prompt == prompts]:
                rows = self._model.embed_texts(strings, prompts=prompts)
                for string, row in zip(strings, rows, strict=True):
                    self._rows[string, prompts] = row.copy()  # a view would keep its whole batch
        embeddings = np.empty((len(texts), self._model.spec.config.width), np.float32)
        for index, text in enumerate(texts):
            embeddings[index] = self._rows[text]
            self._rows.move_to_end(text)
        while len(self._rows) > self._capacity:
            self._rows.popitem(last=False)
        return embeddings, len(missing)
