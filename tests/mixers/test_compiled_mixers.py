"""`torch.compile(fullgraph=True)` of the mixers, against eager calls and their definitions in float64."""

from unittest import mock

import pytest
import torch
import torch._inductor.config

from ssm_megatron.mixers import StateCache
from ssm_megatron.ops.tape import Tape
from support.compiler import Whole, fresh_compiler  # noqa: F401
from support.definitions import DEFINITIONS
from support.mixers import VARIANTS, build, randomized
from support.problems import TOLERANCE, assert_agree
from support.targets import needs_interpreter

KINDS = ["mamba2", "mamba1-jamba", "hyena-complex"]


def with_gradients(output, hidden, weights):
    gradients = torch.autograd.grad(output.square().sum(), [hidden, *weights.values()])
    results = zip(["output", "hidden", *weights], [output, *gradients], strict=True)
    return {name: t.detach().cpu() for name, t in results}


def check_training(name, backend, device="cpu", compiler="aot_eager"):
    mixer = randomized(build(VARIANTS[name], backend=backend)).to(device)
    whole, weights = Whole(mixer, device, compiler), dict(mixer.named_parameters())
    for length in (7, 13, 3):
        hidden = torch.randn(length, 2, 16, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        with mock.patch.object(Tape, "record", autospec=True, side_effect=Tape.record) as record:
            output = whole(hidden)
            in_forward = record.call_count
            found = with_gradients(output, hidden, weights)
        assert 0 < in_forward == record.call_count  # backward runs no forward again
        assert_agree(found, with_gradients(mixer(hidden), hidden, weights), TOLERANCE[torch.float32])
    assert whole.compiled == [True, False, False]

    wide = {name: t.detach().cpu().double().requires_grad_() for name, t in (weights | {"": hidden}).items()}
    hidden = wide.pop("")
    truth = with_gradients(DEFINITIONS[type(mixer.settings)](mixer.settings, wide, hidden), hidden, wide)
    assert_agree(found, truth, TOLERANCE[torch.float32])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba1-jamba", "hyena-truncated"])
def test_one_graph_serves_every_length(name):
    check_training(name, "torch")


@pytest.mark.slow
@pytest.mark.thorough
@needs_interpreter
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})  # less for g++
def test_inductor_around_triton_kernels():
    check_training("mamba2", "triton", compiler="inductor")


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_inductor_on_a_gpu(name):
    check_training(name, "triton", "cuda")


@pytest.mark.gpu
def test_inductors_cuda_graphs_leave_the_operators_out():
    mixer = randomized(build(VARIANTS["mamba2"])).cuda()
    whole, weights = torch.compile(mixer, fullgraph=True, mode="reduce-overhead"), dict(mixer.named_parameters())
    for cut in range(3, 8):  # it warms up, records, and then replays
        hidden, edges = torch.randn(12, 16, device="cuda", requires_grad=True), torch.tensor([0, cut, 12])
        found, eager = (with_gradients(own(hidden, edges), hidden, weights) for own in (whole, mixer))
        assert_agree(found, eager, TOLERANCE[torch.float32])


def test_one_graph_serves_all_documents():
    mixer = randomized(build(VARIANTS["hyena-implicit"]))
    whole, weights = Whole(mixer), dict(mixer.named_parameters())
    for edges in ([0, 2, 2, 5, 7], [0, 20, 30], [0, 1, 2, 3]):
        hidden = torch.randn(edges[-1], 16, requires_grad=True)
        found, eager = (with_gradients(own(hidden, torch.tensor(edges)), hidden, weights) for own in (whole, mixer))
        assert_agree(found, eager, 1e-5)
    assert whole.compiled == [True, False, False]


def check_generation(compiled, mixer, device="cpu"):
    caches = StateCache(6), StateCache(6)
    prompts = [([0, 1], [2, 5]), ([2, 3], [9, 2]), ([5, 4, 1], [4, 1, 8])]
    for slots, lengths in [*prompts, ([0, 1], [1, 1]), ([4, 0, 2], [1, 1, 1]), ([1, 2], [1, 1])]:
        hidden = torch.randn(sum(lengths), 16, device=device)
        found, eager = (
            {"y": own(hidden, cache=cache.batch(slots, lengths)), **dict(enumerate(cache.states.values()))}
            for own, cache in zip((compiled, mixer), caches, strict=True)
        )
        assert_agree(found, eager, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("name", "device"),
    [("mamba2", "cpu"), pytest.param("mamba2", "cuda", marks=pytest.mark.gpu)],
)
def test_prompts_and_decode_steps(name, device):
    mixer = randomized(build(VARIANTS[name])).to(device)
    check_generation(whole := Whole(mixer, device, "eager"), mixer, device)
    assert whole.compiled == [True, True, False, True, False, False]  # a new cache, prompts, and steps


def test_a_growing_cache_breaks_the_graph():
    mixer = randomized(build(VARIANTS["hyena-implicit"]))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="an implicit filter's cache grows"):
        check_generation(Whole(mixer), mixer)
    hidden, in_pieces = torch.randn(3, 16), torch.compile(mixer, backend="eager")
    assert_agree({"y": in_pieces(hidden, cache=StateCache(1).batch([0], [3]))}, {"y": mixer(hidden)}, 1e-5)
