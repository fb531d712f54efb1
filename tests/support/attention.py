"""Attention's problems, their dense float64 form, and a count of the kernels that serve them."""

import collections

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron.mixers import AttentionConfig
from ssm_megatron.mixers.attention.rope import rotate
from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.context import locate_tokens
from support.problems import TOLERANCE, assert_agree, boundaries

SETTINGS = AttentionConfig(rope_fraction=0.5, rope_base=50, rope_interpolation=2)
LAYOUTS = ("contiguous", "zigzag", "zigzag_per_document")


class Kernels(TorchDispatchMode):
    """Counts attention's forward operators by name and key heads, and the reads of a device's values."""

    def __init__(self):
        super().__init__()
        self.calls, self.reads = collections.Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **kwargs or {})
        if "attention" in name and "backward" not in name:
            self.calls[name, args[1].shape[1 if name.startswith("_scaled") else -2]] += 1
        if name in ("_local_scalar_dense", "_to_copy") and args[0].device.type != "cpu":
            self.reads += not torch.is_tensor(result) or result.device.type == "cpu"
        return result


def dense(query, key, value, lengths, window=None):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])
    (heads, size), half = query.shape[2:], query.shape[3] // 4
    turns = torch.exp(1j * positions[:, None, None].double() / 2 * 50.0 ** -(torch.arange(half).double() / half))
    groups = torch.arange(heads) // (heads // key.shape[2])

    def rotated(x):
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    scores = torch.einsum("bihp,bjhp->bhij", rotated(query), rotated(key)[:, :, groups]) / size**0.5
    visible = (document[:, None] == document).tril().triu(1 - (window or len(document)))
    return torch.einsum("bhij,bjhp->bihp", scores.masked_fill(~visible, -torch.inf).softmax(-1), value[:, :, groups])


def ours(query, key, value, cu_seqlens, cp, window=None):
    placement = locate_tokens(query, cu_seqlens, cp)
    query, key = rotate(query, SETTINGS, placement), rotate(key, SETTINGS, placement)
    return causal_attention(query, key, value, placement, window=window)


def check(device, lengths, *, rows=1, layout=None, dtype=torch.float32, groups=2, size=8, window=None):
    """Compares the output and all gradients for 4 heads, and returns the `Kernels` that ran. Only one row is packed."""
    cp = layout and ContextParallel(dist.group.WORLD, layout)
    edges, generator = boundaries(lengths) if rows == 1 else None, torch.Generator().manual_seed(0)
    shapes = [(rows, sum(lengths), heads, size) for heads in (4, groups, groups, 4)]
    *whole, dy = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def own(tensor):
        return cp.shard(tensor, edges) if cp else tensor.clone()

    local, own_dy = [own(t).to(device).requires_grad_() for t in whole], own(dy).to(device)
    with Kernels() as kernels:
        y = ours(*local, edges, cp, window)
        found = [y, *torch.autograd.grad(y, local, own_dy)]
    whole = [t.double().requires_grad_() for t in whole]
    expected = dense(*whole, lengths, window)
    truth = [own(t) for t in (expected, *torch.autograd.grad(expected, whole, dy.double()))]
    names = [f"{name} {layout} {dtype} {lengths[:5]} {window}" for name in ("y", "dq", "dk", "dv")]
    assert_agree(
        dict(zip(names, (t.cpu() for t in found), strict=True)), dict(zip(names, truth, strict=True)), TOLERANCE[dtype]
    )
    return kernels


def problems_for(layout, scale=1):
    """Rows, and the lengths of a row's documents."""
    unit = 2 * dist.get_world_size() * scale
    packed = [unit, 0, 3 * unit] if layout == "zigzag_per_document" else [1, 0, 3 * unit + 2, 2 * unit - 3]
    return [(2, [5 * unit]), (1, packed)]
