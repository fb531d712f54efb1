"""Compares an operator on context-parallel ranks with one rank in float64."""

from dataclasses import replace

import torch
import torch.distributed as dist

from ssm_megatron.parallel import ContextParallel
from support.problems import TOLERANCE, assert_agree

LAYOUTS = ["contiguous", "zigzag", "zigzag_per_document"]


def positions(layout, length, cu_seqlens=None):
    """This rank's tokens, from the layouts' definitions and not from the library's table."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = torch.arange(length)
    if layout == "contiguous":
        return tokens.view(ranks, -1)[rank]
    per_document = layout == "zigzag_per_document" and cu_seqlens is not None
    documents = tokens.split(cu_seqlens.diff().tolist()) if per_document else [tokens]
    return torch.cat([d.view(2 * ranks, len(d) // (2 * ranks))[[rank, -1 - rank]].flatten() for d in documents])


def check_sharded(problem, layout, backend, dtype=None, leaving_used_by=None, device="cpu"):
    dtype = dtype or (torch.float32 if backend in ("triton", "npu") else torch.float64)
    whole = problem.rounded(dtype)
    cp = ContextParallel(dist.group.WORLD, layout)
    x, cu_seqlens = whole.tokens[whole.main], whole.options.get("cu_seqlens")
    mine = positions(layout, x.shape[1], cu_seqlens)
    assert torch.equal(cp.shard(x, cu_seqlens), x[:, mine])
    part = replace(whole, tokens={name: t[:, mine] for name, t in whole.tokens.items()}).with_options(cp=cp)
    if "mask" in whole.options:
        part.options["mask"] = whole.options["mask"][:, mine]

    dy, d_leaving = whole.cotangents()

    def share_of_d_leaving(leaving):
        if leaving_used_by is not None:
            return d_leaving(leaving) if dist.get_rank() == leaving_used_by else None
        owners = torch.arange(leaving.numel()).view(leaving.shape) % dist.get_world_size()
        return d_leaving(leaving) * (owners == dist.get_rank())

    found = part.solve(backend, device, cotangents=(dy[:, mine], share_of_d_leaving))
    for name in found.keys() & {"y", *(f"d_{name}" for name in whole.tokens)}:
        found[name] = found[name].new_zeros(len(x), x.shape[1], *found[name].shape[2:]).index_copy(1, mine, found[name])
    for name in sorted(found.keys() - {"leaving"}):
        dist.all_reduce(total := found[name].contiguous().to(device))  # hccl takes no tensor of the host's
        found[name] = total.cpu()
    assert_agree(found, whole.truth(), TOLERANCE[dtype])
