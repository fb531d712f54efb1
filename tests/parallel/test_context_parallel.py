"""Every operator, backend and layout on real ranks equals one rank in float64."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from ssm_megatron.mixers import GatedDelta, GatedDeltaConfig, Mamba2, Mamba2Config, Mamba3, Mamba3Config
from ssm_megatron.ops.conv.operator import CAUSAL_CONV
from ssm_megatron.parallel import ContextParallel, halo, state_scan
from ssm_megatron.parallel.state_scan import StateScan
from support.problems import (
    SEQUENCE_PROBLEMS,
    assert_values,
    conv_problem,
    long_conv_problem,
    mamba3_problem,
    modal_problem,
    selective_problem,
    ssd_problem,
    unit_conv,
    unit_scan,
)
from support.ranks import run_ranks
from support.sharded import LAYOUTS, check_sharded
from support.targets import cpu_backends, needs_interpreter


def _layouts_equal_one_rank(backend):
    unit = 2 * dist.get_world_size()
    for layout in LAYOUTS:
        aligned = layout == "zigzag_per_document"
        documents = [unit, 0, 3 * unit, unit] if aligned else [1, 0, 4 * unit - 3, 2, unit, 0]
        for make in SEQUENCE_PROBLEMS.values():
            small = {ssd_problem: {"H": 2, "G": 1}, mamba3_problem: {"H": 1}}.get(make, {})
            check_sharded(make(rows=3, length=3 * unit, states=aligned, **small), layout, backend)
            check_sharded(make(documents=documents, states=not aligned, **small), layout, backend)


@pytest.mark.slow
@cpu_backends
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.thorough("3-triton", "3-npu", "3-reference")
def test_layouts_equal_one_rank(backend, ranks):
    run_ranks(ranks, _layouts_equal_one_rank, backend)


def _random_cases(backend, count):
    unit, draw = 2 * dist.get_world_size(), random.Random(dist.get_world_size())
    for seed in range(count):
        layout = draw.choice(LAYOUTS)
        lengths = [draw.choice([0, 1, 2, 5, 12]) for _ in range(draw.randint(0, 4))] + [draw.randint(1, 20)]
        if layout == "zigzag_per_document":
            lengths = [length * unit for length in lengths]
        lengths[-1] += -sum(lengths) % unit
        common = {"documents": lengths, "states": draw.random() < 0.7, "extras": draw.random() < 0.5, "seed": seed}
        if draw.random() < 0.5:
            kept = [sorted(draw.randint(0, length) for _ in range(2)) for length in lengths]
            mask = [a <= t < b for length, (a, b) in zip(lengths, kept, strict=True) for t in range(length)]
            common["mask"] = torch.tensor([mask])
        shape = {"H": draw.choice([1, 3]), "P": draw.choice([1, 5]), "G": 1, "N": draw.choice([2, 40])}
        scan = ssd_problem(**shape, chunk_size=draw.choice([None, 8]), **common)
        conv = conv_problem(C=8, G=2, W=draw.choice([1, 2, 4, 11, 30]), **common)
        modal = modal_problem(C=3, pairs=draw.random() < 0.5, method=draw.choice(["chunked", "fft"]), **common)
        for problem in (scan, conv, modal, selective_problem(C=2, N=shape["N"], **common)):
            if draw.random() < 0.3:
                problem.shared.pop("state", None)
            check_sharded(problem.with_options(return_state=draw.random() < 0.6), layout, backend)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
@pytest.mark.thorough("1", "4", "5")
def test_random_layouts_documents_and_masks(ranks):
    run_ranks(ranks, _random_cases, "torch", 25)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.thorough
def test_random_layouts_on_triton():
    run_ranks(2, _random_cases, "triton", 4)


def _second_round_at_once():
    send = StateScan.send
    StateScan.send = lambda relay, *arguments: (send(relay, *arguments), relay.pass_on(), relay.pass_on())
    _random_cases("torch", 4)


def test_a_scan_may_start_the_second_round_early():
    run_ranks(3, _second_round_at_once)


def _products_beside_transfers(kind, settings):
    counter, beside = FlopCounterMode(display=False), []

    class Watched(state_scan.Transfer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.before = counter.get_total_flops()

        def wait(self):
            beside.append(counter.get_total_flops() - self.before)
            return super().wait()

    state_scan.Transfer = Watched
    mixer = kind(256, settings, cp=ContextParallel(dist.group.WORLD, "zigzag"))
    with counter:
        mixer(torch.randn(2048, 1, 256)).sum().backward()
    return beside


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Mamba2, Mamba2Config(state_size=8)),
        (Mamba3, Mamba3Config(state_size=8)),
        (GatedDelta, GatedDeltaConfig(key_heads=2, value_head_dim=8)),
    ],
    ids=["mamba2", "mamba3", "gated_delta"],
)
def test_both_rounds_run_beside_products(kind, settings):
    for beside in run_ranks(2, _products_beside_transfers, kind, settings):
        assert [flops > 0 for flops in beside] == [True] * 4


def _convolutions_beside_halos(backend, layout):
    """In order: each start and end of a transfer, and the tokens of each call of a kernel."""
    events, kernels, cp = [], CAUSAL_CONV.load(backend), ContextParallel(dist.group.WORLD, layout)
    choose = kernels.causal_conv

    class Watched(halo.Transfer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            events.append("send")

        def wait(self):
            events.append("wait")
            return super().wait()

    def watched(kernel):
        return lambda inputs, *rest: (events.append(inputs.x.shape[1]), kernel(inputs, *rest))[1]

    def choose_watched(*arguments):
        conv, *arranged = choose(*arguments)
        return conv._make(map(watched, conv)), *arranged

    halo.Transfer, kernels.causal_conv = Watched, choose_watched
    unit_conv(torch.ones(1, 40, requires_grad=True), cp=cp, backend=backend)[0].sum().backward()
    return events


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_interpreter)])
def test_halos_travel_while_all_tokens_are_convolved(backend):
    beside = ["send", 40, "wait"]
    assert run_ranks(2, _convolutions_beside_halos, backend, "contiguous") == [beside * 2, [*beside, 3, 3, *beside]]
    assert run_ranks(2, _convolutions_beside_halos, backend, "zigzag") == [[*beside, 3, 3, *beside]] * 2


def _long_conv():
    unit = 2 * dist.get_world_size()
    mask = (torch.arange(3 * unit) >= torch.tensor([[2], [unit + 1]])) & (torch.arange(3 * unit) < 3 * unit - 1)
    for layout in LAYOUTS:
        documents = [unit, 0, 3 * unit] if layout == "zigzag_per_document" else [1, 0, 4 * unit - 1]
        for channels in (1, 4):
            check_sharded(long_conv_problem(2, 3 * unit, channels), layout, "torch")
            check_sharded(long_conv_problem(2, 3 * unit, channels, mask=mask), layout, "torch")
            check_sharded(long_conv_problem(C=channels, documents=documents), layout, "torch")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_long_conv_trades_tokens_for_channels(ranks):
    run_ranks(ranks, _long_conv)


def _on_one_gpu():
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    for make in SEQUENCE_PROBLEMS.values():
        for layout in LAYOUTS:
            check_sharded(make(documents=[400, 0, 200]), layout, "triton", device="cuda")


@pytest.mark.gpu
def test_layouts_on_a_gpu():
    run_ranks(2, _on_one_gpu, timeout=500)


def _zigzag_impulse(backend):
    cp = ContextParallel(dist.group.WORLD, "zigzag")
    return unit_scan(cp.shard(torch.eye(8)[:1]), cp=cp, backend=backend)[0]


@cpu_backends
def test_zigzag_is_not_read_as_contiguous(backend):
    first, second = run_ranks(2, _zigzag_impulse, backend)
    assert_values(first, [1, 1 / 2, 1 / 64, 1 / 128])
    assert_values(second, [1 / 4, 1 / 8, 1 / 16, 1 / 32])


def _short_segments(backend):
    cp = ContextParallel(dist.group.WORLD, "contiguous")
    check_sharded(conv_problem(1, 128, C=4, G=1, W=128), "contiguous", backend)
    x = cp.shard(torch.arange(1.0, 9)[None]).requires_grad_()
    y, _ = unit_conv(x, cp=cp, backend=backend)
    y.sum().backward()
    return y.detach(), x.grad


@cpu_backends
def test_halo_spans_several_ranks(backend):
    outputs, gradients = zip(*run_ranks(4, _short_segments, backend), strict=True)
    assert_values(torch.cat(outputs), [1, 3, 6, 10, 14, 18, 22, 26])
    assert_values(torch.cat(gradients), [4, 4, 4, 4, 4, 3, 2, 1])


def _uneven_ranks(backend):
    for make in SEQUENCE_PROBLEMS.values():
        for kept in (range(4), range(4, 8), range(0)):
            mask = torch.tensor([[token in kept for token in range(8)]])
            check_sharded(make(1, 8, mask=mask, states=0 not in kept), "contiguous", backend)
        check_sharded(make(1, 8), "zigzag", backend, leaving_used_by=1)
        check_sharded(make(2, 12), "zigzag", backend, dtype=torch.bfloat16)

        padded = make(documents=[8, 4], mask=torch.tensor([[True] * 5 + [False] * 3 + [True] * 3 + [False]]))
        for tensor in padded.tokens.values():
            tensor[~padded.options["mask"]] = 1e4
        check_sharded(padded, "zigzag_per_document", backend)


@pytest.mark.slow
@cpu_backends
@pytest.mark.thorough("triton")
def test_every_rank_joins_every_exchange(backend):
    run_ranks(2, _uneven_ranks, backend)


def _refusals():
    zigzag, per_document = (ContextParallel(dist.group.WORLD, name) for name in LAYOUTS[1:])
    with pytest.raises(ValueError, match="4 equal pieces, but it has 10 tokens; pad it to 12"):
        unit_scan(torch.ones(1, 5), cp=zigzag)
    with pytest.raises(ValueError, match=r"document 0 .* has 5 tokens; pad it to 8"):
        unit_conv(torch.ones(1, 4), cu_seqlens=[0, 5, 8], cp=per_document)
    with pytest.raises(ValueError, match="from 0 to all 8 tokens"):
        unit_conv(torch.ones(1, 4), cu_seqlens=[0, 4], cp=zigzag)
    with pytest.raises(ValueError, match="padding inside sequence 0"):
        unit_scan(torch.ones(1, 4), mask=torch.full((1, 4), dist.get_rank() == 0), cp=zigzag)
    with pytest.raises(ValueError, match="unknown context layout 'ring'"):
        ContextParallel(dist.group.WORLD, "ring")


def test_impossible_layouts_are_refused_on_every_rank():
    run_ranks(2, _refusals)


@contextlib.contextmanager
def counted_bytes():
    """The bytes that this rank sends to others. The profiler confirms that no other collective ran."""
    sent, original = [], dist.all_to_all_single

    def counting(output, rows, receive_counts, send_counts, **options):
        sent.append((sum(send_counts) - send_counts[dist.get_rank()]) * rows.shape[1:].numel() * rows.element_size())
        return original(output, rows, receive_counts, send_counts, **options)

    dist.all_to_all_single = counting
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield sent
    finally:
        dist.all_to_all_single = original
    assert [e.name for e in profile.events() if e.name.startswith("c10d::")] == ["c10d::alltoall_base_"] * len(sent)


def _mixer_traffic():
    mixer = Mamba2(128, Mamba2Config(state_size=32, head_dim=32), cp=ContextParallel(dist.group.WORLD, "zigzag"))
    traffic = {}
    for length in (256, 4096):
        with counted_bytes() as forward:
            y = mixer(torch.randn(length, 1, 128))
        with counted_bytes() as backward:
            y.sum().backward()
        traffic[length] = (sum(forward), sum(backward))
    return traffic


@pytest.mark.slow
def test_traffic_does_not_grow_with_length():
    state_bytes = 8 * 32 * 32 * 4
    for traffic in run_ranks(8, _mixer_traffic):
        print(f"(forward, backward) bytes by local length: {traffic}; one state: {state_bytes}")
        assert traffic[256] == traffic[4096]
        assert all(0 < sent <= 4 * state_bytes for sent in traffic[256])


def _short_documents():
    sent = {}
    for name, documents in {"short": [4] * 64, "long": [256], "longer": [512]}.items():
        problem = ssd_problem(H=2, P=16, G=1, N=32, documents=documents, states=False)
        with counted_bytes() as sent[name]:
            tokens = {k: t[:, : sum(documents) // 2].float() for k, t in problem.tokens.items()}
            cp = ContextParallel(dist.group.WORLD, "zigzag_per_document")
            problem.operator(**tokens, **problem.rounded(torch.float32).shared, **problem.options, cp=cp)
        check_sharded(problem, "zigzag_per_document", "torch")
    return {name: sum(counts) for name, counts in sent.items()}


def test_many_short_documents_move_tokens_instead_of_states():
    token_bytes, state_bytes = (3 * 2 * 16 + 2 + 2 * 32) * 4, 2 * 16 * 32 * 4  # x, z, y, dt, B and C
    for sent in run_ranks(2, _short_documents):
        assert sent["short"] == 64 * token_bytes < 64 * state_bytes
        assert sent["long"] == sent["longer"] < 3 * state_bytes
