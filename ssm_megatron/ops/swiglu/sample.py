from ssm_megatron.ops.samples import Draw, Problem
from ssm_megatron.ops.swiglu.operator import swiglu


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    return {"swiglu": Problem(swiglu, {"pair": draw(2, 9, 64)})}
