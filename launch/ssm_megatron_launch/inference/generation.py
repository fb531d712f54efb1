"""Generation for any number of prompts. Each call of the model mixes pieces of prompts with single tokens."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.inference.sampling import Settings, choose
from ssm_megatron_launch.inference.tokens import TextDecoder, checked_tokens

if TYPE_CHECKING:
    from ssm_megatron_launch.inference.runner import ModelRunner

Prompt = str | Sequence[int]


class Token(NamedTuple):
    prompt: int  # its index
    token: int
    logprob: float  # by the model, before temperature and filters
    text: str | None  # what it completes; None if there is no tokenizer
    is_last: bool


@dataclass
class Completion:
    """The new tokens. One that stopped it is among them, but not in the text."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str | None = ""

    def add(self, new: Token) -> None:
        self.tokens.append(new.token)
        self.logprobs.append(new.logprob)
        self.text = None if new.text is None else (self.text or "") + new.text


def completions(tokens: Iterable[Token], count: int, has_text: bool) -> list[Completion]:
    results = [Completion(text="" if has_text else None) for _ in range(count)]
    for new in tokens:
        results[new.prompt].add(new)
    return results


@dataclass
class _Sequence:
    index: int
    unread: np.ndarray  # the rest of the prompt, or the last token chosen
    random: np.random.Generator
    text: TextDecoder | None
    produced: int = 0


def stream(model: "ModelRunner", prompts: Sequence[Prompt], **options: Any) -> Iterator[Token]:
    """Bad settings and prompts raise here, before the first token is asked for."""
    settings = Settings(**options)
    if settings.stop_tokens is None:
        stops = model.stored.end_tokens(model.tokenizer)
    else:
        stops = checked_tokens(settings.stop_tokens, model.vocab_size, "stop_tokens").tolist()
    encoded = [checked_tokens(_encoded(model, prompt), model.vocab_size, "a prompt") for prompt in prompts]
    if not all(map(len, encoded)):
        raise UserError("a prompt needs at least one token")
    return _generate(model, encoded, settings, set(stops)) if settings.max_new_tokens and encoded else iter(())


def _encoded(model: "ModelRunner", prompt: Prompt) -> Sequence[int]:
    if not isinstance(prompt, str):
        return prompt
    if model.reader is None:
        raise UserError(f"{model.stored.folder} has no tokenizer, so give the prompt as tokens")
    return model.reader.prompt(prompt)


def _generate(model: "ModelRunner", prompts: list[np.ndarray], settings: Settings, stops: set[int]) -> Iterator[Token]:
    cache = model.new_cache(min(settings.batch_size, len(prompts)))
    queue, active = deque(enumerate(prompts)), dict[int, _Sequence]()
    suppressed = torch.tensor(model.stored.suppressed_tokens(model.tokenizer), dtype=torch.long, device=model.device)
    while queue or active:
        for slot in (slot for slot in range(len(cache)) if slot not in active and queue):
            index, prompt = queue.popleft()
            text = None if model.tokenizer is None else TextDecoder(model.tokenizer, prompt.tolist())
            active[slot] = _Sequence(index, prompt, np.random.default_rng([settings.seed, index]), text)
            cache.free([slot])

        pieces = _next_pieces(active, settings.prefill_tokens * model.context_group.size())
        tokens, counts = torch.from_numpy(np.concatenate(list(pieces.values()))), list(map(len, pieces.values()))
        hidden = model.hidden_states(tokens, counts, cache, list(pieces), last_only=True)
        ready = [(row, slot) for row, slot in enumerate(pieces) if not len(active[slot].unread)]
        if not ready:
            continue
        logits = model.logits(hidden[[row for row, _ in ready]])
        allowed = logits.index_fill(1, suppressed, -torch.inf) if len(suppressed) else logits
        chosen = choose(allowed, [active[slot].random.random() for _, slot in ready], settings).contiguous()
        if dist.get_world_size() > 1:  # ranks that chose differently would stop at different times
            dist.broadcast(chosen, 0)
        logprobs = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
        for (_, slot), token, logprob in zip(ready, chosen.tolist(), logprobs.tolist(), strict=True):
            sequence = active[slot]
            if not np.isfinite(logprob):
                raise UserError(f"the model's logits for prompt {sequence.index} are not finite; try precision fp32")
            sequence.unread, sequence.produced = np.array([token]), sequence.produced + 1
            if is_last := token in stops or sequence.produced == settings.max_new_tokens:
                del active[slot]
            piece = None if sequence.text is None else sequence.text.add([] if token in stops else [token], is_last)
            yield Token(sequence.index, token, logprob, piece, is_last)


def _next_pieces(active: dict[int, _Sequence], budget: int) -> dict[int, np.ndarray]:
    """By slot: every chosen token, and as much of the oldest prompts as the budget allows."""
    pieces = {}
    for slot, sequence in active.items():
        count = 1 if sequence.produced else min(budget, len(sequence.unread))
        budget -= 0 if sequence.produced else count
        if count:
            pieces[slot], sequence.unread = sequence.unread[:count], sequence.unread[count:]
    return dict(sorted(pieces.items()))
