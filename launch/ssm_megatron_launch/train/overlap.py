"""What Megatron's overlapped exchanges need from a training loop."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn


def prepare_overlapped_gather(model: Any, layers: Iterable[nn.Module]) -> None:
    """`model` is Megatron's DDP, which waits for a parameter only when the module that holds it is called.

    A mixer may read a child's weight without calling it, and a layer calls its norm out of the buckets' order. So each
    layer first waits for all of its parameters.
    """
    for layer in layers:
        groups = dict.fromkeys(model.param_to_bucket_group[p] for p in layer.parameters() if p.requires_grad)
        layer.register_forward_pre_hook(functools.partial(_wait_for, list(groups)))
    # Each bucket starts the next, but a forward pass goes through the float32 and the 16-bit ones side by side.
    for group in (*model.bucket_groups, *model.expert_parallel_bucket_groups):
        following = group.next_param_gather_bucket_group
        if following is not None and following.buckets[0].param_data.dtype != group.buckets[0].param_data.dtype:
            group.next_param_gather_bucket_group = None


def _wait_for(groups: list[Any], *call: Any) -> None:
    for group in groups:
        group.finish_param_sync()


def start_userbuffers(config: TransformerConfig, tokens: int) -> None:
    """A collective. Every projection that overlaps then gathers or scatters exactly [tokens, hidden] in bf16."""
    engine = importlib.import_module("transformer_engine.pytorch.module.base")
    modes = getattr(engine, "UserBufferQuantizationMode", None)  # older versions have one mode
    engine.destroy_ub()  # of an earlier model in this process
    engine.initialize_ub(
        [tokens, config.hidden_size],
        config.tensor_model_parallel_size,
        dtype=torch.bfloat16,
        bootstrap_backend=config.tp_comm_bootstrap_backend,
        **({} if modes is None else {"quantization_modes": [modes.NONE]}),
    )
