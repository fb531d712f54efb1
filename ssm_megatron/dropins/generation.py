"""The sampling loop of `mamba_ssm`, for any model with the forward of `MambaLMHeadModel`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.dropins.inference import InferenceParams


@dataclass
class Generated:
    sequences: Tensor  # with their prompts
    scores: tuple[Tensor, ...] | None  # the logits of each new token

    def __getitem__(self, key: str | int) -> Any:
        """By name or position, as in the output class of transformers that the original returns."""
        return vars(self)[key] if isinstance(key, str) else (self.sequences, self.scores)[key]


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    """One token for each row of logits [B,V]. `top_k=1` is greedy, and a filter of 0 is off."""
    if top_k == 1:
        return logits.argmax(-1)
    if not (temperature > 0 and 0 <= top_p <= 1 and 0 <= min_p <= 1):
        raise ValueError(f"{temperature=} must be positive, and {top_p=} and {min_p=} from 0 to 1")
    candidates = None
    if top_k > 0:
        logits, candidates = logits.topk(min(top_k, logits.shape[-1]))
    chances = (logits.float() / temperature).softmax(-1)
    if 0 < top_p < 1:
        ranked, order = chances.sort(descending=True)
        chances = chances.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    if min_p:
        chances = chances * (chances >= min_p * chances.amax(-1, keepdim=True))
    chosen = chances.multinomial(1)
    return (chosen if candidates is None else candidates.gather(-1, chosen))[:, 0]


@torch.inference_mode()
def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Any = None,
) -> Generated:
    """Adds tokens to input_ids [B,L], at least one, until `max_length` or until all rows give `eos_token_id` at once.

    `teacher_outputs` [B,T] dictates the tokens before position T. `cg` replays the steps from a CUDA graph.
    """
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [batch, length] and hold a token, not {list(input_ids.shape)}")
    if not 0 < repetition_penalty < math.inf:
        raise ValueError(f"repetition_penalty must be positive, not {repetition_penalty}")
    if cg and not input_ids.is_cuda:
        raise NotImplementedError(f"cg=True needs CUDA graphs, which {input_ids.device.type} lacks; pass cg=False")
    began, (rows, prompt) = time.perf_counter(), input_ids.shape
    params = InferenceParams(max(max_length, prompt + 1), rows)
    sequences = torch.cat([input_ids, input_ids.new_zeros(rows, params.max_seqlen - prompt)], 1)
    positions = input_ids.new_zeros(rows, 1, dtype=torch.int32)
    if cg:
        params.lengths_per_sample = positions[:, 0]

    def forward(tokens: Tensor) -> Tensor:
        position_ids = positions.long() if params.seqlen_offset else None
        output = model(tokens, position_ids=position_ids, inference_params=params, num_last_tokens=1)
        return output.logits[:, -1, :vocab_size]

    if streamer is not None:
        streamer.put(input_ids.cpu())
    scores, tokens = [], input_ids
    for length in range(prompt, params.max_seqlen):
        if cg and length == prompt + 2:  # one step has run, so nothing is left to compile
            forward = _captured(forward, tokens)
        logits = forward(tokens)
        positions.fill_(length)
        params.seqlen_offset = length
        if output_scores:
            scores.append(logits.clone())
        if teacher_outputs is not None and length < teacher_outputs.shape[1]:
            sequences[:, length] = teacher_outputs[:, length]
        else:
            logits = _penalised(logits, sequences[:, :length], repetition_penalty)
            sequences[:, length] = sample(logits, top_k, top_p, min_p, temperature)
        tokens = sequences[:, length, None]
        if streamer is not None:
            streamer.put(tokens.cpu())
        if eos_token_id is not None and (tokens == eos_token_id).all():
            break
    if streamer is not None:
        streamer.end()
    if enable_timing:
        tokens.cpu()  # waits for the device
        print(f"The prompt and {length + 1 - prompt} new tokens took {1000 * (time.perf_counter() - began):.0f} ms")
    return Generated(sequences[:, : length + 1].contiguous(), tuple(scores))


def _penalised(logits: Tensor, earlier: Tensor, penalty: float) -> Tensor:
    if penalty == 1:
        return logits
    seen = logits.gather(1, earlier.long())
    return logits.scatter(1, earlier.long(), torch.where(seen > 0, seen / penalty, seen * penalty))


def _captured(forward: Callable[[Tensor], Tensor], example: Tensor) -> Any:
    """Capturing runs no kernel, so it leaves the states as they are."""
    graph, inputs = torch.cuda.CUDAGraph(), example.clone()
    with torch.cuda.device(inputs.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        logits = forward(inputs)

    def replay(tokens: Tensor) -> Tensor:
        inputs.copy_(tokens)
        graph.replay()
        return logits

    return replay


class GenerationMixin:
    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """The states of each layer, for a model to define. `generate` lets the layers allocate their own."""
        raise NotImplementedError(f"{type(self).__name__} does not define allocate_inference_cache")

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Tensor | Generated:
        """`kwargs` are those of `decode`."""
        filters = top_k, top_p, min_p, temperature
        output = decode(input_ids, self, max_length, *filters, output_scores=output_scores, **kwargs)
        if not return_dict_in_generate:
            return output.sequences
        return output if output_scores else Generated(output.sequences, None)
