"""`ssm-megatron` with stock Megatron's `MambaMixer` on mamba-ssm's kernels in the place of our Mamba-2.

All else is the same, and so are the initial weights. mamba-ssm's convolution is a CUDA extension that takes minutes
to build, so our Triton kernel serves there.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.figures import Figure
from benchmarks.gpu.device import DTYPE, Device
from ssm_megatron.mixers import Mamba2Config
from ssm_megatron.ops.conv.interface import ConvInputs
from ssm_megatron.ops.conv.triton import sliding_backward, sliding_forward
from ssm_megatron.parallel.context import locate_tokens

_SCAN, _NORM = "mamba_ssm.ops.triton.ssd_combined", "mamba_ssm.ops.triton.layernorm_gated"
CHUNK = 256  # mamba-ssm's default, which is faster than Megatron's 128


def _conv_forward(x: Tensor, weight: Tensor, bias: Tensor, *unused: Any) -> Tensor:
    return sliding_forward(ConvInputs(x.mT, weight, bias, None), True, locate_tokens(x.mT, None, None).segments).mT


def _conv_backward(x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    dx, segments = rest[3], locate_tokens(x.mT, None, None).segments
    return dx, *sliding_backward(ConvInputs(x.mT, weight, bias, None), True, segments, dy.mT, lambda _: dx.mT)[1:]


@functools.cache
def _kernels() -> tuple[Any, Any]:
    modules = peers.mamba_ssm().modules
    vars(modules[_SCAN]).update(causal_conv1d_fwd_function=_conv_forward, causal_conv1d_bwd_function=_conv_backward)
    Device().retune(modules.values())
    return modules[_SCAN].mamba_split_conv1d_scan_combined, modules[_NORM].RMSNorm


def launch_kernels(
    device: Device, name: str, case: str, settings: Mamba2Config, hidden_size: int, rows: int, length: int
) -> Iterator[Figure]:
    """The stock mixer's calls, so that all cores can compile them ahead."""
    (scan, norm), (inner, _, heads) = _kernels(), settings.sizes(hidden_size)
    convolved = inner + 2 * settings.groups * settings.state_size
    tensors = [
        device.randn(*shape) for shape in ((rows, length, inner + convolved + heads), (convolved, 4), (convolved,))
    ]
    tensors += [device.randn(heads, dtype=dtype) for dtype in (torch.float32, torch.float32, DTYPE)]
    options = {"headdim": settings.head_dim, "ngroups": settings.groups, "norm_before_gate": False}
    y = scan(*(tensor.requires_grad_() for tensor in tensors), chunk_size=CHUNK, **options)
    y = norm(inner, group_size=inner // settings.groups, norm_before_gate=False, device=y.device, dtype=DTYPE)(y)
    y.backward(torch.empty_like(y))
    yield from ()


def _use_stock_mixer() -> None:
    _kernels()
    sys.modules.update(peers.mamba_ssm().modules)  # where Megatron looks for them
    from megatron.core.ssm import mamba_mixer

    from ssm_megatron.mcore import mixer as mixer_layers
    from ssm_megatron.mcore import versions

    ours = mixer_layers.megatron_mixer(Mamba2Config)

    class Stock:
        def __new__(cls, config: Any, submodules: Any, *, settings: Mamba2Config, options: Any, **rest: Any) -> Any:
            sizes = {"mamba_state_dim": settings.state_size, "mamba_head_dim": settings.head_dim}
            stock_config = dataclasses.replace(config, mamba_num_groups=settings.groups, **sizes)
            mixer = mamba_mixer.MambaMixer(stock_config, submodules, chunk_size=CHUNK, **rest)
            weights = ours(config, submodules, settings=settings, options=options, **rest).state_dict()
            mixer.load_state_dict({versions.MAMBA_PARAMETER_NAMES.get(key, key): t for key, t in weights.items()})
            return mixer

    vars(mixer_layers)["megatron_mixer"] = {Mamba2Config: Stock}.__getitem__


if __name__ == "__main__":
    from ssm_megatron_launch.cli import main

    _use_stock_mixer()
    main()
