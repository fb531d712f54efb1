"""The tiles under triton-ascend."""

from ssm_megatron.ops.backends.triton.tuning import Table


def selective_candidates(state_size: int, width: int, interpreted: bool) -> Table:
    return dict.fromkeys(("walk", "gradients"), ({"TILE": 16, "BLOCK_N": 1, "BLOCK_C": 32, "STAGES": 1},))
