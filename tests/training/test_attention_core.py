"""What the attention core hands to Transformer Engine."""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams

from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers import AttentionConfig
from support.ranks import run_ranks


class Recorder(torch.nn.Module):
    def forward(self, query, key, value, mask, packed_seq_params):
        self.tensors = query, key, value
        return query.flatten(-2)


def _layouts_are_plain():
    cases = itertools.product((1, 6), (1, 2, "packed", "packed rows"), (1, 2), (0.0, 0.5, 1.0), (None, 0.3))
    for length, rows, groups, fraction, scale in cases:
        core = CoreAttention(
            config=None,
            settings=AttentionConfig(rope_fraction=fraction, scale=scale),
            options=StackOptions("auto", None, 0, transformer_engine=False),
            pg_collection=SimpleNamespace(cp=dist.group.WORLD),
            layer_number=1,
        )
        core.fused = [Recorder()]
        packing = None if rows in (1, 2) else PackedSeqParams(cu_seqlens_q=torch.tensor([0, length]))
        batch = 2 if rows == 2 else 1
        query, key, value = torch.randn(length, batch, groups, 4 * 8).split([16, 8, 8], -1)  # as Megatron cuts them
        tensors = [t.squeeze(1) if rows == "packed" else t for t in (query.reshape(length, batch, -1, 8), key, value)]
        assert core(*tensors, None, packed_seq_params=packing).shape == (length, batch, groups * 16)
        for tensor in core.fused[0].tensors:
            assert tensor.dim() == (4 if packing is None else 3)
            assert (tensor.storage_offset(), tensor.stride()) == (0, torch.empty(tensor.shape).stride())


def test_transformer_engine_gets_the_strides_of_new_tensors():
    run_ranks(1, _layouts_are_plain)
