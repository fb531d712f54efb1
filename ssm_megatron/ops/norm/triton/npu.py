"""The tiles under triton-ascend."""

from ssm_megatron.ops.backends.triton.npu import block
from ssm_megatron.ops.backends.triton.tuning import Table

_TILE = 1024  # values; of at least two tokens, since triton-ascend cannot analyse a mask of one


def norm_piece(width: int) -> int:
    return next(piece for piece in range(min(width, _TILE // 2), 0, -1) if width % piece == 0)


def norm_candidates(width: int) -> Table:
    only = {"TILE": _TILE // block(width), "BLOCK_C": block(width)}
    return {"forward": [only], "backward": [only]}
