"""What all layers of a stack are told, and how they read a packed batch."""

import copy
from dataclasses import dataclass
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import nn

from ssm_megatron import platforms
from ssm_megatron.mcore.inference import CachedPacking
from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel
from ssm_megatron.parallel.layouts import LayoutName


def has_transformer_engine() -> bool:
    return transformer_engine.HAVE_TE and platforms.current().has_cuda_extensions


@dataclass(frozen=True)
class StackOptions:
    backend: str | Backend
    context_layout: LayoutName | None  # None is Megatron's own: zigzag, and for each document when packed
    seed: int
    transformer_engine: bool
    packed_context_layout: LayoutName | None = None  # where it is not `context_layout`
    residual_multiplier: float = 1.0
    norm_eps_outside: bool = False
    apex_norms: bool = False
    fused_activation: bool = False
    grouped_gemm: bool = False

    def __post_init__(self) -> None:
        if self.transformer_engine and not has_transformer_engine():
            raise ValueError("Transformer Engine was asked for, but it is not installed or there is no GPU")
        if self.grouped_gemm and not self.transformer_engine:
            raise ValueError("grouped_gemm needs Transformer Engine")

    @property
    def linears(self) -> tuple[type, type]:
        """The column- and row-parallel classes."""
        if self.transformer_engine:
            return transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear
        return ColumnParallelLinear, RowParallelLinear

    def sequence(self, packing: Any, cp_group: Any, tokens: int) -> tuple[Boundaries | None, ContextParallel | None]:
        """`cu_seqlens` and `cp` for a call with these `packed_seq_params`, and so many tokens on this rank."""
        if packing is None:
            return None, ContextParallel(cp_group, self.context_layout or "zigzag")
        if packing.local_cp_size is not None:  # dynamic context parallelism gives each batch its own ranks
            if packing.cp_group is None and packing.local_cp_size != 1:
                raise ValueError(f"packed_seq_params has local_cp_size={packing.local_cp_size}, but no cp_group")
            cp_group = packing.cp_group
        layout = self.packed_context_layout or self.context_layout or "zigzag_per_document"
        boundaries = getattr(packing, "host_boundaries", None) or _read(packing)
        total = tokens * (1 if cp_group is None else cp_group.size())
        if boundaries[-1] < total:  # Megatron counts what follows the last document as one more
            boundaries = [*boundaries, total]
        return boundaries, None if cp_group is None else ContextParallel(cp_group, layout)


def read_boundaries_once(stack: nn.Module) -> None:
    """Makes each forward pass of `stack` wait for the device once, and not in every layer."""
    stack.register_forward_pre_hook(_with_host_boundaries, with_kwargs=True)


def _with_host_boundaries(stack: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    if options.get("packed_seq_params") is None or isinstance(options["packed_seq_params"], CachedPacking):
        return None
    packing = copy.copy(options["packed_seq_params"])
    packing.host_boundaries = _read(packing)
    return arguments, options | {"packed_seq_params": packing}


def _read(packing: Any) -> list[int]:
    # Padding follows its document, so a causal layer can treat it as that document's last tokens.
    cu_seqlens = packing.cu_seqlens_q if packing.cu_seqlens_q_padded is None else packing.cu_seqlens_q_padded
    if cu_seqlens is None:
        raise ValueError("packed_seq_params has no cu_seqlens_q, so the documents' boundaries are unknown")
    return cu_seqlens.tolist()
