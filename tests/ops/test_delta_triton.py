"""What is particular to the delta rule's Triton kernels: tiles, linked chunks, bfloat16 and offsets."""

import pytest
import torch

from ssm_megatron.ops.delta import reference, triton
from ssm_megatron.ops.delta.interface import DeltaInputs, DeltaOptions
from ssm_megatron.ops.delta.triton import tiles
from ssm_megatron.parallel.segments import Segments, Span
from support.ahead_of_time import every_delta_tile
from support.problems import assert_agree, delta_problem
from support.targets import triton_targets

with_decay = pytest.mark.parametrize("decay", ["head", "channel"])


@pytest.mark.slow
@pytest.mark.thorough("*x64-*", "*x256-*", "*-channel-*")
@triton_targets
@with_decay
@pytest.mark.parametrize("tile", every_delta_tile(), ids=lambda t: f"{t.tokens}x{t.keys}-{t.dtype}")
def test_every_tile(target, tile, decay):
    K = tile.keys // 2 + 8
    assert tiles.delta_tiles(K, tile.dtype) == tile
    delta_problem(1, tile.tokens + 3, 1, tile.values + 8, 1, K, decay=decay).check(target, tile.dtype)


@triton_targets
@pytest.mark.parametrize(("decay", "H", "G"), [("none", 1, 1), ("head", 4, 2), ("channel", 2, 1)])
def test_chunks_are_linked_in_both_directions(target, decay, H, G):
    delta_problem(H=H, G=G, documents=[3, 67, 0], decay=decay, chunk_size=32).check(target)


class _FromOtherRanks:
    is_local, wants_summary = False, True

    def __init__(self, given):
        self.given = given

    def send(self, *sent):
        self.sent = sent

    def receive(self):
        return self.given


@triton_targets
@pytest.mark.parametrize("chunk_size", [None, 32], ids=["whole", "cut"])
def test_what_other_ranks_are_sent(target, chunk_size):
    """With keys enough that the matrix remembers every chunk."""
    problem = delta_problem(H=1, K=40, V=32, documents=[67, 0, 2])
    segments = Segments(1, 69, [Span(0, 0, 67), Span(0, 67, 67), Span(0, 67, 69)])

    def solve(kernels, device, dtype):
        tokens = {name: t.to(device, dtype) for name, t in problem.tokens.items()}
        call = DeltaInputs(**tokens), DeltaOptions(0.7, True, chunk_size), segments
        there, back = (
            _FromOtherRanks(t.to(device, dtype)) for t in (problem.shared["state"], problem.shared["state"].flip(0))
        )
        y, kept = kernels.forward(*call, there)
        gradients = kernels.backward(*call, back, kept, tokens["v"].flip(1))
        return {index: t.cpu() for index, t in enumerate([y, *there.sent, back.sent[0], *gradients])}

    assert_agree(solve(triton, target.device, torch.float32), solve(reference, "cpu", torch.float64), 1e-4)


def test_only_a_gpu_that_would_idle_gets_chunks():
    def chunks(programs, *lengths):
        segments = Segments(len(lengths), max(lengths), [Span(row, 0, size) for row, size in enumerate(lengths)])
        return max(lengths) / tiles.delta_chunk_size(segments, programs)

    assert (chunks(64, 32768), chunks(8, 32768), chunks(8, 1024), chunks(8, *[4096] * 8)) == (1, 16, 1, 1)


@triton_targets
def test_a_pair_of_programs_gives_what_one_does(target, monkeypatch):
    problem = delta_problem(H=1, documents=[97, 0]).rounded(torch.float32)
    inputs = {name: t.to(target.device) for name, t in (problem.tokens | problem.shared).items()}
    found = []
    for paired in (False, True):
        monkeypatch.setattr(tiles, "walks_in_pairs", lambda programs, paired=paired: paired)
        found.append(problem.operator(**inputs, **problem.options, backend="triton"))
    assert found[0][0].all()
    torch.testing.assert_close(*found, rtol=0, atol=0)


def _repeating(decay, beta, spread, rate, names="k", length=256, K=32):
    problem = delta_problem(1, length, 1, 32, 1, K, decay=decay)
    for name in names:
        problem.tokens[name] = problem.tokens[name][:, :1] + spread * problem.tokens[name]
    problem.tokens["beta"].fill_(beta)
    problem.tokens["log_decay"] *= rate
    return problem


REPEATS = {
    "reflecting": (1.99, 0.05, 0.1),
    "replacing": (1, 0.05, 0.1),
    "equal": (2, 0, 0.1),
    "one-token": (1, 0.05, 0.1, "qkv"),
    "undecayed": (2, 0, 0),
    "long": (2, 0.01, 0.001, "k", 1024, 128),
}


@pytest.mark.slow
@pytest.mark.thorough("*undecayed*", "*long*")
@triton_targets
@with_decay
@pytest.mark.parametrize("case", REPEATS)
def test_repeated_keys_in_bfloat16(target, decay, case):
    """The worst case, where large terms cancel and roundings add up without fading."""
    _repeating(decay, *REPEATS[case]).check(target, torch.bfloat16)


@triton_targets
@with_decay
def test_repeated_keys_in_float16(target, decay):
    """Its products are float32, but dv is stored in 11 bits."""
    _repeating(decay, *REPEATS["equal"], length=64).check(target, torch.float16)


@triton_targets
@with_decay
def test_offsets_beyond_32_bits(target, decay):
    """Most pages of the buffer are never touched."""
    compact = delta_problem(1, 260, 1, decay=decay, states=False, mask=(torch.arange(260) >= 255)[None])
    compact = compact.rounded(torch.bfloat16)
    found = []
    for stride in (2**23 + 2**17, 64):
        buffer = torch.empty(1, 260, stride, dtype=torch.bfloat16, device=target.device)
        tokens = {}
        for number, (name, values) in enumerate(compact.tokens.items()):
            tokens[name] = buffer[..., 8 * number :][..., : values[0, 0].numel()].view(values.shape).copy_(values)
        leaves = {name: t.detach().requires_grad_() for name, t in tokens.items()}
        options = compact.options | {"mask": compact.options["mask"].to(target.device), "backend": "triton"}
        y, _ = compact.operator(**leaves, **options)
        found.append([y, *torch.autograd.grad(y, list(leaves.values()), tokens["v"])])
    assert found[0][0].any()
    torch.testing.assert_close(*found, rtol=0, atol=0)
