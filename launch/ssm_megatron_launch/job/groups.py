"""Megatron's process groups."""

import contextlib
import datetime
from collections.abc import Iterator

from megatron.core import parallel_state
from torch.distributed.distributed_c10d import _set_pg_timeout

import ssm_megatron_patches
from ssm_megatron_launch.recipes import Recipe


@contextlib.contextmanager
def megatron_groups(recipe: Recipe) -> Iterator[None]:
    """Patches Megatron and forms its process groups, inside a job that exists."""
    parallel = recipe.parallel
    with ssm_megatron_patches.adapt(apex_adam=recipe.kernels.apex.adam):
        parallel_state.initialize_model_parallel(
            parallel.tensor,
            parallel.pipeline,
            parallel.virtual_pipeline if parallel.virtual_pipeline > 1 else None,
            context_parallel_size=parallel.context,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=parallel.expert_tensor,
            distributed_timeout_minutes=parallel.timeout_seconds / 60,
        )
        # 0.16 leaves this one group at torch's half hour.
        timeout = datetime.timedelta(seconds=parallel.timeout_seconds)
        _set_pg_timeout(timeout, parallel_state.get_expert_data_parallel_group_gloo())
        yield
        parallel_state.destroy_model_parallel()
