"""The definition: Mamba-1 is Mamba-2's loop with heads of one channel."""

from torch import Tensor

from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions
from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.ssd.reference import ssd_loop
from ssm_megatron.parallel.segments import Span


def selective_loop(
    inputs: ScanInputs, options: ScanOptions, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = inputs._replace(x=inputs.x[..., None], z=None if inputs.z is None else inputs.z[..., None])
    y, state, total_step = ssd_loop(inputs, options, span, None if state is None else state[:, None], outputs)
    return y[..., 0], state[:, 0], total_step[:, 0]


_scan = LoopScan(selective_loop)
forward, backward = _scan.forward, _scan.backward
