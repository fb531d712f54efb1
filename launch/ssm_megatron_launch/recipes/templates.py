"""What a tokenizer's template adds to every text."""

from typing import Any

_TEXT = 2**32 - 1  # no token's id


def template_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that a `tokenizers.Tokenizer` puts before a text, and those after it."""
    import tokenizers

    text = tokenizers.Encoding()
    text.pad(1, pad_id=_TEXT)
    ids = text.ids if tokenizer.post_processor is None else tokenizer.post_processor.process(text).ids
    return ids[: ids.index(_TEXT)], ids[ids.index(_TEXT) + 1 :]
