"""What a model of `mamba_ssm` carries from one call to the next."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class InferenceParams:
    """Layers go on from their states if `seqlen_offset` is above zero. The caller advances it."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None  # for attention, in place of `seqlen_offset`

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def states_of(layer: Any, params: InferenceParams, rows: int) -> tuple[Any, ...]:
    """Views of this batch's rows in a layer's states, which are allocated on first use."""
    if layer.layer_idx is None:
        raise ValueError(f"{type(layer).__name__} needs a layer_idx to keep its states in inference_params")
    first, memory = params.batch_size_offset, params.key_value_memory_dict
    if layer.layer_idx not in memory:
        memory[layer.layer_idx] = layer.allocate_inference_cache(first + rows, params.max_seqlen)
    states = memory[layer.layer_idx]
    if len(states[0]) < first + rows:
        raise ValueError(f"inference_params holds {len(states[0])} sequences, but this batch needs {first + rows}")
    return tuple(None if state is None else state[first : first + rows] for state in states)
