from functools import partial

from torch import Tensor
from torch.distributed import ProcessGroup

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.splitting import Destinations
from ssm_megatron.ops.compiling import compilable
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.norm.interface import NormOptions
from ssm_megatron.ops.sequence import on_device
from ssm_megatron.parallel.tensor import sum_over_neighbours

GATED_RMS_NORM = Operator("gated_rms_norm", __package__, ("reference", "torch", "triton", "npu"))


@compilable()
def gated_rms_norm(
    x: Tensor,
    weight: Tensor,
    z: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    tp_group: ProcessGroup | None = None,
    backend: str | Backend = "auto",
    gradient_out: Destinations | None = None,
) -> Tensor:
    """`norm(x * silu(z)) * weight + bias`, or with `norm_before_gate`, `(norm(x) * weight + bias) * silu(z)`.

    x, z [...,C]. weight, bias [C]. Each run of `group_size` channels is normalised by its own root mean
    square; by default all channels are one group.

    `tp_group` names the ranks that one group spans, each holding C of its channels. `group_size` then counts
    the channels on all of them. A smaller multiple of C makes each run of neighbouring ranks a group.
    """
    shapes = Shapes("gated_rms_norm")
    pattern = " ".join([*(f"dim{index}" for index in range(x.dim() - 1)), "C"])
    shapes.check("x", x, pattern)
    shapes.check("weight", weight, "C")
    shapes.check_optional("z", z, pattern)
    shapes.check_optional("bias", bias, "C")
    if not eps >= 0:
        raise shapes.error(f"eps must not be negative, but is {eps}")

    channels, ranks = shapes["C"], 1 if tp_group is None else tp_group.size()
    group_size = channels * ranks if group_size is None else group_size
    if group_size < 1 or channels * ranks % group_size:
        raise shapes.error(f"group_size={group_size} must divide the {channels * ranks} channels")
    sum_over_ranks = None
    if tp_group is not None and ranks > 1:
        if group_size == channels or group_size % channels:
            raise shapes.error(
                f"with tp_group, group_size counts a group's channels on all its ranks, so it must be a multiple "
                f"above C={channels}, not {group_size}. Omit tp_group if no group spans ranks"
            )
        sum_over_ranks = partial(sum_over_neighbours, group=tp_group, span=group_size // channels)

    dz_out = shapes.check_destinations(gradient_out, "z").get("z")
    options = NormOptions(float(eps), min(group_size, channels), group_size, norm_before_gate, sum_over_ranks, dz_out)
    kernels = GATED_RMS_NORM.select(backend, x, weight, z, bias)
    with on_device(x.device):
        rows, gate = x.reshape(-1, channels), None if z is None else z.reshape(-1, channels)
        return kernels.gated_rms_norm(rows, weight, gate, bias, options).reshape(x.shape)
