"""Repairs to the checkpoints of Megatron's optimizers, on any device."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ssm_megatron_patches.declaration import Patch

_TORCH_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def _uses_torch_adam(distributed: Any) -> bool:
    return type(distributed.optimizer) in _TORCH_ADAMS


def _index_mixed_types(distributed: Any) -> None:
    """Megatron indexes a group's parameters, then moves the float32 ones to its front."""
    by_group = zip(distributed.model_fp32_groups, distributed.model_float16_groups, strict=True)
    for group, (wide, narrow) in enumerate(by_group):
        for order, parameter in enumerate([*wide, *narrow]):
            distributed.model_param_group_index_map[parameter] = (group, order)


def _moments(shard: torch.Tensor) -> dict[str, torch.Tensor]:
    return {name: torch.zeros_like(shard, requires_grad=False) for name in ("exp_avg", "exp_avg_sq")}


def _create_torch_state(adam: torch.optim.Optimizer) -> None:
    """Megatron cannot save or load until torch's Adam has a state, which it would get at its first step."""
    for group in adam.param_groups:
        for shard in group["params"]:
            adam.state[shard] = {"step": torch.tensor(0.0), **_moments(shard)}


def _ready_to_checkpoint(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> None:
        init(self, *arguments, **options)
        if hasattr(self, "model_param_group_index_map"):  # a stub or an FSDP optimizer has no shards
            _index_mixed_types(self)
            if _uses_torch_adam(self):
                _create_torch_state(self.optimizer)

    return wrapper


def _create_fused_state(adam: Any) -> None:
    """What Transformer Engine's or apex's Adam would make at its first step."""
    for group in adam.param_groups:
        if not getattr(adam, "capturable", False):
            group.setdefault("step", 0)
        for shard in (shard for shard in group["params"] if not adam.state.get(shard)):
            if hasattr(adam, "initialize_state"):
                adam.initialize_state(shard, adam.store_param_remainders and shard.dtype == torch.bfloat16)
            else:
                adam.state[shard] = _moments(shard)


def create_adam_state(adam: Any) -> None:
    """If it has none. It is not made sooner because it may hold a copy of the weights, and those may yet be loaded."""
    if type(adam).__name__ == "FusedAdam":
        _create_fused_state(adam)
    elif type(adam) in _TORCH_ADAMS and not adam.state:
        _create_torch_state(adam)


def _with_adam_state(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        create_adam_state(self.optimizer)
        return read(self, *arguments, **options)

    return wrapper


def _from_step_zero(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def wrapper(self: Any, state_dict: dict[str, Any]) -> None:
        state = state_dict.get("optimizer", state_dict).get("state", {})
        if _uses_torch_adam(self) and "common_step" not in state:
            for moments in state.values():
                moments.setdefault("step", torch.tensor(0.0))
        load(self, state_dict)

    return wrapper


def _separate_steps(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def wrapper(self: Any, state_dict: dict[str, Any]) -> None:
        load(self, state_dict)
        if _uses_torch_adam(self):
            for state in self.optimizer.state.values():
                state["step"] = state["step"].clone()

    return wrapper


def _keep_step(assign: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(assign)
    def wrapper(self: Any, model_param: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
        if _uses_torch_adam(self):
            tensors = {**tensors, "step": self._get_main_param_and_optimizer_states(model_param)["step"]}
        with torch.no_grad():  # the shards of float32 parameters are views that want a gradient
            assign(self, model_param, tensors)

    return wrapper


def _unpadded_offsets(describe: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(describe)
    def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
        padded = [buffer.param_index_map for buffer in self.buffers]
        for buffer in self.buffers:
            padding = [0, *itertools.accumulate(b.grad_data.numel() - b.numel_unpadded for b in buffer.buckets)]
            buffer.param_index_map = {
                parameter: (start - padding[bucket], end - padding[bucket], bucket)
                for parameter, (start, end, bucket) in buffer.param_index_map.items()
            }
        try:
            return describe(self, *arguments, **options)
        finally:
            for buffer, offsets in zip(self.buffers, padded, strict=True):
                buffer.param_index_map = offsets

    return wrapper


_TARGET = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_UNSHARDED = [
    f"megatron.core.optimizer.optimizer:{name}" for name in ("Float16OptimizerWithFloat16Params", "FP32Optimizer")
]

PATCHES = [
    *(
        Patch(target, _with_adam_state, "it cannot save Adam's state before the first update has made it")
        for target in (f"{_TARGET}.get_parameter_state_dp_zero", *(f"{o}.state_dict" for o in (_TARGET, *_UNSHARDED)))
    ),
    *(
        Patch(
            f"{optimizer}.load_state_dict",
            _from_step_zero,
            "it does not save the step of torch's Adam while that is 0",
            signature="self, state_dict",
        )
        for optimizer in _UNSHARDED
    ),
    Patch(
        f"{_TARGET}.__init__",
        _ready_to_checkpoint,
        "it confuses the moments of float32 and 16-bit parameters, and cannot save torch's Adam before a step",
        signature="self, optimizer, config",
    ),
    Patch(
        f"{_TARGET}.sharded_param_state_fully_reshardable",
        _unpadded_offsets,
        "it drops the padding between buckets but not from their offsets, and so saves later buckets shifted",
        signature="self, model_sharded_state_dict",
        only_if="OPTIMIZER_SHIFTS_BUCKETS",
    ),
    Patch(
        f"{_TARGET}.load_state_dict",
        _separate_steps,
        "it gives all parameters of torch's Adam one step counter, which each of them then advances",
        signature="self, state_dict",
    ),
    Patch(
        f"{_TARGET}._set_main_param_and_optimizer_states",
        _keep_step,
        "it takes the step of torch's Adam from among the moments, where it is absent or stale",
        signature="self, model_param, tensors",
    ),
]
