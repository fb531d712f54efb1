"""megatron-core is written for CUDA, and needs no redirection there."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ssm_megatron_patches.declaration import Patch


def patches() -> list[Patch]:
    step = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.step_with_ready_grads"
    reason = "torch's Adam makes several passes over its state unless it is fused"
    return [Patch(step, _with_fused_adam, reason, signature="self")]


def _with_fused_adam(step: Callable[..., bool]) -> Callable[..., bool]:
    """The choice lasts for one step, so that no checkpoint carries it to another kind of device."""

    @functools.wraps(step)
    def wrapper(self: Any) -> bool:
        adam = self.optimizer
        groups = adam.param_groups if type(adam) in (torch.optim.Adam, torch.optim.AdamW) else []
        groups = [group for group in groups if group.get("fused") is None and not group.get("foreach")]
        groups = [group for group in groups if all(shard.device.type == "cuda" for shard in group["params"])]
        for group in groups:
            group["fused"] = True
            for shard in group["params"]:
                state = adam.state.get(shard, {})
                if "step" in state and state["step"].device.type == "cpu":  # as it is made, and as it is loaded
                    state["step"] = state["step"].to(shard.device, non_blocking=True)
        try:
            return step(self)
        finally:
            for group in groups:
                group["fused"] = None

    return wrapper
