"""What is particular to the Triton kernels: tiles, offsets, bounds and determinism."""

import pytest
import torch

from benchmarks.traffic.meter import metered
from benchmarks.traffic.scan import without_running
from ssm_megatron import ops
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import Request
from ssm_megatron.ops.ssd.triton import tiles
from support.ahead_of_time import every_ssd_tile
from support.problems import (
    SEQUENCE_PROBLEMS,
    TOLERANCE,
    assert_agree,
    conv_problem,
    delta_problem,
    modal_problem,
    norm_problem,
    selective_problem,
    ssd_problem,
)
from support.targets import fast_targets, needs_interpreter, triton_targets


def test_an_npu_needs_triton_ascend():
    request = Request("ssd", "npu", frozenset([torch.float32]), 256)
    assert "needs triton-ascend" in dispatch.declines("triton", request)
    assert dispatch.declines("triton", request._replace(device_type="cuda")) is None


@pytest.mark.slow
@triton_targets
@pytest.mark.parametrize("tile", every_ssd_tile(), ids=lambda t: f"{t.tokens}x{t.head}x{t.state}-{t.dtype}")
@pytest.mark.parametrize("ragged", [False, True], ids=["full", "ragged"])
def test_every_ssd_tile(target, tile, ragged):
    P, N, length = (tile.head + 8, tile.state - 8, tile.span + 3) if ragged else (tile.head, tile.state, 3 * tile.span)
    assert tiles.ssd_tiles(N, tile.dtype) == tile
    ssd_problem(1, length, 2, P, 1, N, chunk_size=2 * tile.span, extras=ragged, seed=1).check(target, tile.dtype)


@triton_targets
@pytest.mark.parametrize("splits", [1, 2, 3])
def test_splits_of_any_size_sum_a_groups_gradients(target, splits, monkeypatch):
    monkeypatch.setattr(tiles, "ssd_splits", lambda spans, members: splits)
    ssd_problem(2, 9, H=6, G=2, extras=False).check(target)


@triton_targets
def test_huge_steps_in_16_bits_leave_later_tokens_accurate(target):
    """Their running log decay is kept in one part."""
    problem = ssd_problem(1, 128, H=2, G=1, extras=False, states=False)
    problem.tokens["dt"][:, 3:90], problem.tokens["x"][:, 3:90] = 1e4, 0
    problem = problem.rounded(torch.float16)
    found, truth = problem.solve(*target), problem.truth()
    later = [{name: own[name][:, 90:] for name in ("y", "d_x", "d_dt", "d_B", "d_C")} for own in (found, truth)]
    assert_agree(*later, TOLERANCE[torch.float16])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_programs_at_once(dtype):
    """The interpreter runs programs one by one, so only a GPU can show a race."""
    documents = [3000, 1, 4191, 1000]
    for problem in (
        selective_problem(C=256, G=2, N=16, documents=documents),
        modal_problem(C=256, G=256, N=8, documents=documents),
        conv_problem(C=256, G=16, W=128, documents=documents),
        ssd_problem(H=16, P=64, G=2, N=128, documents=documents),
        conv_problem(C=1280, documents=documents),
        delta_problem(H=4, V=128, G=2, K=128, documents=documents),
        delta_problem(H=2, V=128, G=2, K=128, decay="channel", documents=documents),
    ):
        problem = problem.rounded(dtype)
        truth = problem.rounded(torch.float64).solve("torch", "cuda")
        assert_agree(problem.solve("triton", "cuda"), truth, 1e-4 if dtype == torch.float32 else 2e-2)


@fast_targets
@pytest.mark.parametrize("order", ["rows", "length-first"])
def test_offsets_beyond_32_bits(target, order):
    """Only the last tokens of a [1,65600,32768] buffer count, so most of its pages are never touched."""
    buffer = torch.empty(65600 * 32768, dtype=torch.bfloat16, device=target.device)
    kept = 40
    if order == "rows":
        buffer, mask = buffer.view(1, 65600, 32768), (torch.arange(65600) >= 65600 - kept)[None]
    else:
        buffer, mask = buffer.view(32800, 2, 32768).transpose(0, 1), (torch.arange(32800) >= 32800 - kept).expand(2, -1)
    buffer[:, -kept:, :64] = torch.randn(len(buffer), kept, 64, generator=torch.Generator().manual_seed(0)) / 4

    def run(tokens, mask):
        x, B, C, dt = (t.requires_grad_() for t in tokens[..., :26].split([8, 8, 8, 2], -1))
        A, weight = tokens.new_tensor([-0.1, -0.3]), tokens.new_tensor([[0.5, -1, 2]])
        common = {"mask": mask, "backend": target.backend}
        y, _ = ops.ssd(x.unflatten(-1, (2, 4)), dt, A, B[:, :, None], C[:, :, None], dt_softplus=True, **common)
        y = y.flatten(2) + ops.causal_conv(x, weight, activation="silu", **common)[0]
        y = y + ops.selective_scan(x, x, -B.new_ones(8, 8), B, C, dt_softplus=True, **common)[0]
        y = y + ops.modal_conv(x, A[None], A[None], **common)[0] + ops.causal_conv(x, weight.repeat(1, 7), **common)[0]
        gradients = torch.autograd.grad(y[:, -kept:].float().square().sum(), [x, B, C, dt])
        return {index: t[:, -kept:].detach().cpu() for index, t in enumerate([y, *gradients])}

    assert_agree(
        run(buffer, mask), run(buffer[:, -kept:, :64].contiguous(), None), 1e-6 if target.device == "cpu" else 2e-2
    )


@triton_targets
def test_a_convolutions_runs_lie_over_32_bits_apart(target, gpu_tiles, monkeypatch):
    """A micro-batch of 320 in Nemotron-H's projection has this stride, and gets the longest runs."""
    monkeypatch.setattr("ssm_megatron.ops.backends.triton.tiles._ENOUGH_PROGRAMS", 0)
    x = torch.empty(1, 392, 320 * 18560, dtype=torch.bfloat16, device=target.device)[..., :8]
    x.copy_(torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))
    found = []
    for tokens in (x, x.contiguous()):
        y, _ = ops.causal_conv(tokens.requires_grad_(), x.new_tensor([[0.5, -1]]), backend="triton")
        found.append(torch.cat([y, *torch.autograd.grad(y, tokens, tokens)]))
    assert torch.equal(*found)


@needs_interpreter
def test_many_documents_cost_a_wide_filter_no_more_memory():
    def peak(documents):
        x, weight = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((1, 4096, 64), (4, 128)))
        with without_running(), metered() as meter:
            y, _ = ops.causal_conv(x, weight, cu_seqlens=[*range(0, 4097, 4096 // documents)], backend="triton")
            y.backward(y)
        return meter.peak

    assert peak(512) < 1.05 * peak(1)


@triton_targets
def test_norm_offsets_beyond_32_bits(target):
    x = torch.empty(300, 2**23, dtype=torch.bfloat16, device=target.device)[:, :8]
    x.copy_(torch.randn(300, 8, generator=torch.Generator().manual_seed(0)))
    found = []
    for rows in (x, x.contiguous()):
        y = ops.gated_rms_norm(rows.requires_grad_(), rows.new_ones(8), rows, backend="triton")
        found.append(torch.cat([y, *torch.autograd.grad(y, rows, rows)]))
    assert torch.equal(*found)


def _poison(dtype):
    return torch.nan if dtype.is_floating_point else -12345


@triton_targets
def test_bytes_around_the_buffers_are_untouched(target, monkeypatch):
    margin, guarded = 4096, []

    def guarded_empty(tensor, *shape, dtype=None, device=None):
        if device:  # the interpreter's own call
            return torch.empty(shape, dtype=tensor.dtype, device=device)
        shape = torch.Size(shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape)
        dtype = dtype or tensor.dtype
        whole = torch.full((shape.numel() + 2 * margin,), _poison(dtype), dtype=dtype, device=tensor.device)
        guarded.append(whole)
        return whole[margin:-margin].view(shape).detach()

    monkeypatch.setattr(torch.Tensor, "new_empty", guarded_empty)
    for problem in (ssd_problem(1, 65, 3, 24, 1, 20, chunk_size=40), conv_problem(1, 65, 10, 5), norm_problem((3, 20))):
        problem.check(target)
    for make in SEQUENCE_PROBLEMS.values():
        make(documents=[0, 5, 0]).check(target)  # and nothing reads the NaNs that an empty document leaves
    assert len(guarded) > 15
    for whole in guarded:
        around = torch.cat([whole[:margin], whole[-margin:]])
        torch.testing.assert_close(around, torch.full_like(around, _poison(whole.dtype)), equal_nan=True)
