"""Under context parallelism attention keeps at most three times a rank's own queries, keys and values.

Memory is counted in torch's fake process group, because gloo's threads let go of a buffer in their own time.
"""

import importlib
import itertools

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import ssm_megatron_patches
from ssm_megatron import ops
from ssm_megatron.ops.attention import gathered
from ssm_megatron.ops.attention.operator import causal_attention
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.context import locate_tokens
from ssm_megatron_launch.job.model import model_of, transformer_config
from ssm_megatron_launch.recipes import load_recipe
from support.attention import LAYOUTS, Kernels, check, problems_for
from support.problems import TOLERANCE, assert_agree
from support.ranks import run_ranks
from support.runs import QUICK, layout
from support.simulator import collectives
from support.storages import Storages

RANKS, LENGTH = 8, 32
PACKED = [0, 16, 224, 256]


def _as_one_of(ranks):
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    dist.destroy_process_group()
    collectives._job.groups.clear()  # the new group takes the old one's name
    dist.init_process_group("fake", store=dist.HashStore(), rank=ranks - 2, world_size=ranks)


def _memory(device, dtype, name, edges, window, dropout=0.0, groups=2):
    """What forward keeps, what is left after backward, and the peak, each over the rank's own inputs."""
    with Storages() as storages:
        own = [torch.zeros(1, LENGTH, heads, 32, dtype=dtype, device=device) for heads in (8, groups, groups)]
        own, size = [tensor.requires_grad_() for tensor in own], storages.held
        y = causal_attention(
            *own, locate_tokens(own[0], edges, ContextParallel(dist.group.WORLD, name)), dropout, window=window
        )
        kept = storages.held
        torch.autograd.grad(y, own, y.detach())
        return kept / size, (storages.held - y.untyped_storage().nbytes()) / size, storages.peak / size


def _keeps_little(device, dtypes):
    torch.autograd.set_multithreading_enabled(False)  # a device's own thread would let go of the gradients later
    with torch.no_grad():  # the NPU's one mask is made at the first call
        x = torch.zeros(1, 2, 1, 8, device=device)
        causal_attention(x, x, x, locate_tokens(x, None, None))
    for dtype, name, edges, window in itertools.product(dtypes, LAYOUTS, (None, PACKED), (None, 100)):
        kept, left, _ = _memory(device, dtype, name, edges, window)
        assert kept <= 3 and left == 1, (dtype, name, edges, window, kept, left)
    assert _memory(device, dtypes[0], "zigzag", PACKED, None, dropout=0.5)[0] <= 3
    if device == "npu":
        ops.set_npu_options(fusion_attention=False)
        assert _memory(device, dtypes[0], "zigzag", PACKED, None)[0] <= 3

    at_once = _memory(device, dtypes[0], "zigzag", None, None, groups=8)[2]
    gathered.ROUND_BYTES = 1
    kept, _, in_rounds = _memory(device, dtypes[0], "zigzag", None, None, groups=8)
    assert kept <= 3 and in_rounds < at_once / 3


def _in_rounds_and_with_dropout(device, dtype):
    """Backward must run no fused kernel again, unless there is dropout, and then must drop the same weights."""
    cp = ContextParallel(dist.group.WORLD)
    query, key, dy = (torch.randn(1, 8, 1, 16).to(device, dtype) for _ in range(3))
    value = cp.shard(torch.eye(16)[None, :, None]).to(device, dtype).requires_grad_()  # so y is the weights
    for rate in (0.0, 0.5):
        y = causal_attention(query, key, value, locate_tokens(query, None, cp), rate)
        expected = torch.einsum("bihj,bihp->bjhp", y.detach().cpu().float(), dy.cpu().float()).contiguous().to(device)
        dist.all_reduce(expected)
        for _ in range(2):
            with Kernels() as ran:
                (dv,) = torch.autograd.grad(y, value, dy, retain_graph=True)
            assert_agree({"dv": dv.cpu()}, {"dv": cp.shard(expected.cpu())}, TOLERANCE[dtype])
            assert rate or not ran.calls

    with sdpa_kernel(SDPBackend.MATH):
        check(device, [20], layout="zigzag")
    gathered.ROUND_BYTES = 1
    for name, window in zip(LAYOUTS, (None, 5, None), strict=True):
        for rows, lengths in problems_for(name):
            ran = check(device, lengths, rows=rows, layout=name, dtype=dtype, window=window)
            assert device != "cuda" or (ran.calls, ran.reads) == ({("_flash_attention_forward", 1): 2}, 0)


def _on_a_device(device, dtypes):
    _in_rounds_and_with_dropout(device, dtypes[0])
    dist.barrier()
    gathered.ROUND_BYTES, rank = 2**30, dist.get_rank()
    _as_one_of(RANKS)
    if rank == 0:
        _keeps_little(device, dtypes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtypes"),
    [("cpu", [torch.float32]), ("cuda", [torch.bfloat16, torch.float32]), ("npu", [torch.bfloat16])],
)
def test_results_and_memory(device, dtypes):
    run_ranks(2, _on_a_device, device, dtypes, device=device)


def _at_a_million_tokens():
    """A rank of Nemotron-H 8B at TP2 x CP32."""
    _as_one_of(32)
    with Storages() as storages:
        own = [torch.empty(1, 2**15, heads, 128, dtype=torch.bfloat16, device="meta") for heads in (16, 4, 4)]
        own, size = [tensor.requires_grad_() for tensor in own], storages.held
        y = causal_attention(*own, locate_tokens(own[0], None, ContextParallel(dist.group.WORLD)))
        kept = storages.held
        y.backward(y.detach())
    assert kept <= 3 * size and storages.peak < 4 * 2**30


def test_at_a_million_tokens():
    run_ranks(1, _at_a_million_tokens)


def _kept_by_a_layer(attention, ranks):
    """By the whole layer, with its projections and norms."""
    settings = [*QUICK, "model={layers: [attention], hidden_size: 16}", f"model.attention={attention}"]
    recipe = load_recipe(
        "tiny-mamba2", [*settings, *layout(context=ranks), f"data.sequence_length={ranks * LENGTH}"], ranks
    )
    _as_one_of(ranks)
    parallel_state.initialize_model_parallel(context_parallel_size=ranks, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    (layer,) = model_of(recipe, transformer_config(recipe)).decoder.layers
    hidden = torch.zeros(LENGTH, 1, 16, requires_grad=True)
    with Storages() as storages:
        output = layer(hidden, attention_mask=None)
    assert output[0].requires_grad
    parallel_state.destroy_model_parallel()
    return storages.held


def _layers_keep_the_same_at_any_length():
    ssm_megatron_patches.adapt()
    for attention in (
        "{heads: 4, kv_heads: 2, head_dim: 8, rope_fraction: 1}",
        "{heads: 4, head_dim: 8, kv_rank: 6, shared_key_dim: 3, value_dim: 4}",
        "{heads: 4, head_dim: 8, kv_rank: 6, window: 100}",
    ):
        few, many = (_kept_by_a_layer(attention, ranks) for ranks in (4, 16))
        assert few == many <= 3 * (3 * LENGTH * 4 * 8 * 4), (attention, few, many)


def test_a_layer_keeps_no_more_of_a_longer_sequence():
    run_ranks(1, _layers_keep_the_same_at_any_length, timeout=60)
