"""From text to tokens, as the model's training or its source did it."""

import string
from collections.abc import Iterable, Iterator

import numpy as np

from ssm_megatron_launch.recipes.stored import Description
from ssm_megatron_launch.recipes.templates import template_tokens
from ssm_megatron_launch.recipes.tokenizers import JsonTokenizer, Tokenizer

_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)


class TextReader:
    def __init__(self, tokenizer: Tokenizer, about: Description) -> None:
        self._tokenizer, self._about = tokenizer, about
        self._before, self._after = [] if tokenizer.bos is None else [tokenizer.bos], list[int]()
        if not about.is_trained and isinstance(tokenizer, JsonTokenizer):
            self._before, self._after = template_tokens(tokenizer.inner)

    def prompt(self, text: str) -> list[int]:
        """Without a start token, what comes before an empty text is the last document's end."""
        tokens = self._tokenizer.encode_prompt(self._as_trained(text))
        return [*self._before, *tokens, *self._after] or [self._tokenizer.eod]

    def document(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        before, after = (
            (self._before, self._after) if self._about.version > 1 else ([], [])
        )  # the first keeps its losses
        yield np.array(before, np.int64)
        yield from self._tokenizer.encode_long(map(self._as_trained, blocks))
        yield np.array(after, np.int64)

    def _as_trained(self, text: str) -> str:
        return "".join(text.split()).translate(_UPPER) if self._about.upper_case else text
