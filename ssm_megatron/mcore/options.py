"""What all layers of a stack are told, and how they read a packed batch."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel
from ssm_megatron.parallel.layouts import LayoutName


def has_transformer_engine() -> bool:
    return transformer_engine.HAVE_TE and torch.cuda.is_available()


@dataclass(frozen=True)
class StackOptions:
    backend: str
    context_layout: LayoutName | None  # None is Megatron's own: zigzag, and for each document when packed
    seed: int
    transformer_engine: bool

    def __post_init__(self) -> None:
        if self.transformer_engine and not has_transformer_engine():
            raise ValueError("Transformer Engine was asked for, but it is not installed or there is no GPU")

    @property
    def linears(self) -> tuple[type, type]:
        """The column- and row-parallel classes."""
        if self.transformer_engine:
            return transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear
        return ColumnParallelLinear, RowParallelLinear

    def sequence(self, packing: Any, cp_group: Any) -> tuple[Boundaries | None, ContextParallel]:
        """`cu_seqlens` and `cp` for a call with these `packed_seq_params`."""
        if packing is None:
            return None, ContextParallel(cp_group, self.context_layout or "zigzag")
        boundaries = getattr(packing, "host_boundaries", None) or _read(packing)
        return boundaries, ContextParallel(cp_group, self.context_layout or "zigzag_per_document")


def with_host_boundaries(packing: Any) -> Any:
    """A copy for one forward pass, so that its layers do not each wait for the device."""
    packing = copy.copy(packing)
    packing.host_boundaries = _read(packing)
    return packing


def _read(packing: Any) -> list[int]:
    # Padding follows its document, so a causal layer can treat it as that document's last tokens.
    cu_seqlens = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
    if cu_seqlens is None:
        raise ValueError("packed_seq_params has no cu_seqlens_q, so the documents' boundaries are unknown")
    return cu_seqlens.tolist()
