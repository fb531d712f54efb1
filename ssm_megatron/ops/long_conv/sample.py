from typing import Any

from torch import Tensor

from ssm_megatron.ops.conv.operator import causal_conv
from ssm_megatron.ops.long_conv.operator import long_conv
from ssm_megatron.ops.samples import Draw, Problem, SequenceProblem


def _convolve(x: Tensor, taps: Tensor, backend: Any, **sequence: Any) -> Tensor:
    if backend == "reference":
        return causal_conv(x, taps.flip(1), backend=backend, **sequence)[0]
    return long_conv(x, taps, backend=backend, **sequence)


def problems(draw: Draw, length: int) -> dict[str, Problem]:
    return {"long_conv": SequenceProblem(_convolve, {"x": draw(2, length, 8)}, {"taps": draw(8, 70) / 8})}
