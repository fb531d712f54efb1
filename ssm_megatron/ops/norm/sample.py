from ssm_megatron.ops.norm.operator import gated_rms_norm
from ssm_megatron.ops.samples import Draw, Problem


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    gated, weight = {"x": draw(2, 9, 64), "z": draw(2, 9, 64)}, {"weight": draw(64)}
    return {
        "gated_rms_norm, plain": Problem(gated_rms_norm, {"x": gated["x"]}, weight),
        "gated_rms_norm, 4 groups": Problem(gated_rms_norm, gated, weight, {"group_size": 16}),
        "gated_rms_norm, before the gate": Problem(gated_rms_norm, gated, weight, {"norm_before_gate": True}),
    }
