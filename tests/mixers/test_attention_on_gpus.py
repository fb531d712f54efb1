"""Attention is one variable-length call on a GPU, and equals the dense float64 form."""

import numpy as np
import pytest
import torch

from ssm_megatron.mixers.attention.cached import cached_attention
from ssm_megatron.mixers.cache import LayerCache, StateCache
from ssm_megatron.ops.attention import varlen as kernels
from ssm_megatron.ops.attention.operator import attend_in_pieces, attend_to_earlier_keys
from ssm_megatron.ops.attention.pieces import Pieces
from support.attention import LAYOUTS, Kernels, check, problems_for
from support.problems import TOLERANCE, assert_agree
from support.ranks import run_ranks

FLASH, EFFICIENT = "_flash_attention_forward", "_efficient_attention_forward"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PACKED = [130, 0, 1, 300, 0, 64, 17]


def _one_call(dtype, groups=2, size=8):
    """Of the flash kernel with the key heads as they are, or else of the other with all 4."""
    is_flash = dtype != torch.float32 and size <= 256 and torch.cuda.get_device_capability() >= (8, 0)
    return {(FLASH, groups) if is_flash else (EFFICIENT, 4): 1}


def _dtypes():
    return DTYPES if torch.cuda.get_device_capability() >= (8, 0) else DTYPES[1:]


def packed_documents():
    for dtype in _dtypes():
        for groups, size in ((2, 64), (4, 128), (1, 12), (2, 264)):  # 12 is padded; 264 is too wide for flash
            ran = check("cuda", PACKED, dtype=dtype, groups=groups, size=size)
            assert (ran.calls, ran.reads) == (_one_call(dtype, groups, size), 0)


def documents_of_one_token():
    for dtype in _dtypes():
        query, key, value = (torch.randn(1, 5, heads, 8).to("cuda", dtype).requires_grad_() for heads in (4, 2, 2))
        y = attend_in_pieces(query, key, value, Pieces(*np.ones((2, 5), int)), 0.0, "auto")
        y.backward(torch.ones_like(y))
        expected = {"y": value.detach().cpu().repeat_interleave(2, 2), "dv": torch.full(value.shape, 2.0)}
        assert_agree({"y": y.cpu(), "dv": value.grad.cpu()}, expected, TOLERANCE[dtype])


def whole_rows():
    for dtype in _dtypes():
        ran = check("cuda", [200], rows=2, dtype=dtype, size=64)
        ((_, key_heads),) = _one_call(dtype)
        assert ([heads for _, heads in ran.calls.elements()], ran.reads) == ([key_heads], 0)


def windows():
    """Where flash does not serve, there must be a mask: torch drops the other kernel's window in backward."""
    for dtype in _dtypes():
        for rows, lengths in ((1, PACKED), (2, [150])):
            ran = check("cuda", lengths, rows=rows, dtype=dtype, size=16, window=40)
            assert ran.reads == 0 and (ran.calls == {(FLASH, 2): 1}) == ((FLASH, 2) in _one_call(dtype))


def more_documents_than_a_call_takes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "MAX_PIECES", 2)
        for dtype in _dtypes():
            assert check("cuda", PACKED, dtype=dtype).calls == dict.fromkeys(_one_call(dtype), 3)


def queries_after_earlier_keys():
    for dtype in _dtypes():
        for count in (1, 7):
            tensors = [
                torch.randn(2, length, heads, 64).to(dtype) for length, heads in ((count, 4), (150, 2), (150, 2))
            ]
            with torch.no_grad(), Kernels() as ran:
                y = attend_to_earlier_keys(*(t.to("cuda") for t in tensors), 0.0, "auto")
            expected = attend_to_earlier_keys(*(t.double() for t in tensors), 0.0, "auto")
            assert_agree({"y": y.cpu()}, {"y": expected}, TOLERANCE[dtype])
            assert ran.calls == _one_call(dtype)


def prompts_and_decoding():
    """Two sequences gain tokens together. Decoding, whose keys grow at each step, must not go to cuDNN."""
    for dtype in _dtypes():
        ours, theirs = StateCache(2), StateCache(2)
        for counts in ([70, 3], [1, 9], [1, 1]):
            tensors = [torch.randn(1, sum(counts), heads, 64).to(dtype) for heads in (4, 2, 2)]
            on_gpu, on_cpu = (LayerCache.of(cache.batch([1, 0], counts), 0) for cache in (ours, theirs))
            with Kernels() as ran:
                y = cached_attention(*(t.to("cuda") for t in tensors), on_gpu, None, "auto")
            expected = cached_attention(*(t.double() for t in tensors), on_cpu, None, "auto")
            assert_agree({"y": y.cpu()}, {"y": expected}, TOLERANCE[dtype])
            assert ran.calls == _one_call(dtype) if max(counts) > 1 else "cudnn" not in str(ran.calls)
            assert ran.reads == 0


def dropout():
    """With the identity for values, the output is the weights after dropout. Backward must drop the same ones."""
    pieces = Pieces(np.array([24, 8]), np.array([24, 40]))
    for dtype in _dtypes():
        query, key, dy = (torch.randn(1, length, 4, 64).to("cuda", dtype) for length in (32, 64, 32))
        value = torch.eye(64)[None, :, None].repeat(1, 1, 4, 1).to("cuda", dtype).requires_grad_()
        weights, whole = (attend_in_pieces(query / 4, key, value, pieces, rate, "auto") for rate in (0.5, 0.0))
        (dv,) = torch.autograd.grad(weights, value, dy)
        weights, whole = weights.detach().cpu().double(), whole.detach().cpu().double()
        assert 0.4 < (weights > 0).sum() / (whole > 0).sum() < 0.6
        expected = {"y": 2 * whole * (weights > 0), "dv": torch.einsum("bihj,bihp->bjhp", weights, dy.cpu().double())}
        assert_agree({"y": weights, "dv": dv.cpu()}, expected, TOLERANCE[dtype])


def determinism(lengths=(3000, 1, 1095)):
    pieces = Pieces(np.array(lengths), np.array(lengths))
    torch.use_deterministic_algorithms(True)
    try:
        for dtype in _dtypes():
            tensors = [
                torch.randn(1, sum(lengths), heads, 64).to("cuda", dtype).requires_grad_() for heads in (4, 2, 2)
            ]
            first, second = (
                torch.autograd.grad(attend_in_pieces(*tensors, pieces, 0.0, "auto"), tensors, tensors[0].detach())
                for _ in range(2)
            )
            assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))
    finally:
        torch.use_deterministic_algorithms(False)


def context_layouts():
    for layout in LAYOUTS:
        for rows, lengths in problems_for(layout, scale=19):
            for dtype in _dtypes():
                ran = check("cuda", lengths, rows=rows, layout=layout, dtype=dtype, size=64)
                assert (ran.calls, ran.reads) == (_one_call(dtype), 0)
            assert check("cuda", lengths, rows=rows, layout=layout, dtype=torch.float16, window=100).reads == 0


ON_ONE_RANK = (
    packed_documents,
    documents_of_one_token,
    whole_rows,
    windows,
    more_documents_than_a_call_takes,
    queries_after_earlier_keys,
    prompts_and_decoding,
    dropout,
    determinism,
)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_ONE_RANK)
def test_on_one_rank(case):
    torch.manual_seed(0)
    case()


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_context_ranks_that_share_a_gpu(ranks):
    run_ranks(ranks, context_layouts)


def _simulated():
    torch.manual_seed(0)
    for case in ON_ONE_RANK:
        if case not in (whole_rows, determinism):  # the stand-ins have neither torch's choice of kernel nor atomics
            case()


def test_on_a_simulated_device():
    run_ranks(1, _simulated, device="cuda")


def test_context_ranks_on_simulated_devices():
    run_ranks(2, context_layouts, device="cuda")
