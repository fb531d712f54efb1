"""CUDA graphs of training and of decode steps. A simulated device shows what a capture would refuse or lose."""

import contextlib
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron import capture
from ssm_megatron.mixers import StateCache
from support.mixers import VARIANTS, build, randomized
from support.problems import SEQUENCE_PROBLEMS, assert_agree, long_conv_problem, norm_problem
from support.ranks import run_ranks
from support.simulator import device

OTHER_LENGTHS = 70  # more than any cache holds
OPERATORS = SEQUENCE_PROBLEMS | {"long-conv": long_conv_problem}
MIXERS = ["mamba2", "mamba1-jamba", "hyena-complex", "mamba3-mimo", "hyena-medium", "hyena-implicit"]


def operator_training(name, backend, packed, length):
    """The tokens, and a function that gives outputs and gradients."""
    shape = {"documents": [length - 2, 0, 2]} if packed else {"length": length}
    states = {} if name == "long-conv" else {"states": packed}
    problem = norm_problem((2, length, 24)) if name == "norm" else OPERATORS[name](**shape, **states)
    leaves = {name: t.float().cuda().requires_grad_() for name, t in (problem.tokens | problem.shared).items()}

    def step():
        result = problem.operator(**leaves, **problem.options, backend=backend)
        return _with_gradients(result if isinstance(result, tuple) else [result], leaves.values())

    return leaves[problem.main], step


def mixer_training(name, backend, packed, length):
    mixer = randomized(build(VARIANTS[name], backend=backend)).cuda()
    hidden = torch.randn(length, 1 if packed else 2, 16, device="cuda", requires_grad=True)
    cu_seqlens = [0, length - 2, length] if packed else None
    return hidden, lambda: _with_gradients([mixer(hidden, cu_seqlens)], [hidden, *mixer.parameters()])


def _with_gradients(outputs, leaves):
    outputs = [t for t in outputs if t is not None]
    gradients = torch.autograd.grad(sum(t.square().sum() for t in outputs), list(leaves))
    return dict(enumerate(t.detach() for t in (*outputs, *gradients)))


def trainings(backend, length):
    for packed in [True] if backend == "triton" else [False, True]:  # only the torch backend treats rows apart
        yield from (operator_training(name, backend, packed, length)[1] for name in [*OPERATORS, "norm"])
    yield from (mixer_training(name, backend, True, length)[1] for name in MIXERS[: 1 if backend == "triton" else None])


@contextlib.contextmanager
def pretended_capture():
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        yield


class Uploads(TorchDispatchMode):
    """Weak references to all that is copied to the device, and the operators that are given the host's tensors."""

    def __init__(self):
        super().__init__()
        self.tables, self.operators = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **(named or {}))
        given = [t for t in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(t) and t.is_cpu]
        takes_scalars = torch.Tag.pointwise in operator.tags or operator is torch.ops.aten.fill_.Tensor
        if device.is_on_device(result) and any(t.dim() or not takes_scalars for t in given):
            self.operators.append(operator)
            self.tables.append(weakref.ref(result.untyped_storage()))
        return result


def evict_everything():
    gc.unfreeze()  # the rank's start hid the imported modules
    for cache in gc.get_objects():
        if type(cache).__name__ == "_lru_cache_wrapper" and cache.__module__.startswith("ssm_megatron."):
            cache.cache_clear()
    gc.collect()


def _captured_training(backend):
    steps = list(trainings(backend, 3))
    with Uploads() as warming:
        for step in steps:
            step()
    warming.tables = [table for table in warming.tables if table()]
    with pretended_capture(), Uploads() as capturing, device.reads() as reads:
        for step in steps:
            step()
    assert (capturing.operators, reads) == ([], [])

    captured = len(capture._captured)
    with Uploads() as others:
        for name in ("conv", "ssd"):
            operator_training(name, backend, True, 4)[1]()
    evict_everything()
    assert warming.tables and all(table() for table in warming.tables)
    assert others.tables and not any(table() for table in others.tables)
    assert len(capture._captured) == captured


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_capture_needs_nothing_of_the_host_and_only_its_tables_stay(backend):
    run_ranks(1, _captured_training, backend, device="cuda")


def _changing_batches():
    alive = []
    with Uploads() as uploads:
        for length in range(3, 13 + OTHER_LENGTHS):
            operator_training("conv", "torch", True, length)[1]()
            alive.append(sum(bool(table()) for table in uploads.tables))
    return alive


def test_tables_of_changing_batches_do_not_pile_up():
    (alive,) = run_ranks(1, _changing_batches, device="cuda")
    assert 0 < alive[0] < alive[OTHER_LENGTHS] == alive[-1]


def decoding(name, backend):
    """A prefilled cache, the next tokens of two sequences, and a function that takes a step."""
    mixer, cache = randomized(build(VARIANTS[name], backend=backend)).cuda(), StateCache(3)
    tokens = torch.randn(7, 16, generator=torch.Generator().manual_seed(0)).cuda()
    mixer(tokens[:5], cache=cache.batch([2, 0], [3, 2]))
    return cache, tokens[5:], lambda: mixer(tokens[5:], cache=cache.batch([2, 0], [1, 1]))


def _captured_decoding():
    for backend in ("torch", "triton"):
        for name in MIXERS[:-1]:
            step = decoding(name, backend)[2]
            step()
            with pretended_capture(), Uploads() as capturing, device.reads() as reads:
                step()
            assert (capturing.operators, reads) == ([], [])

    refused = partial(pytest.raises, RuntimeError)
    new, growing = operator_training("ssd", "triton", False, 6)[1], decoding("hyena-implicit", "torch")[2]
    x, mixer = torch.ones(1, 4, 16, device="cuda"), build(VARIANTS["mamba2"]).cuda()
    cu_seqlens, mask = torch.tensor([0, 4], device="cuda"), x[..., 0] > 0
    with pretended_capture():
        with refused(match="cannot capture the upload of a table. Make the same call once"):
            new()
        with refused(match="cannot capture a cache of attention or of an implicit filter"):
            growing()
        with refused(match="cannot capture a cache's first use"):
            mixer(x[0], cache=StateCache(1).batch([0], [4]))
        with refused(match="cannot capture a read of cu_seqlens"):
            mixer(x[0], cu_seqlens)
        with refused(match="cannot capture a read of mask"):
            SEQUENCE_PROBLEMS["conv"]().operator(x, x[0].T, mask=mask)
    new()


def test_decoding_can_be_captured_and_the_rest_is_refused():
    run_ranks(1, _captured_decoding, device="cuda")


def captured(step):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        result = step()
    return graph, result, stream


def overwritten_free_memory(side_stream):
    """Takes and zeroes every small block that is free on either stream. Zeros keep a stale table within bounds."""
    torch.cuda.synchronize()
    gc.collect()
    blocks = []
    for stream in (side_stream, torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            reserved = torch.cuda.memory_reserved()
            while torch.cuda.memory_reserved() == reserved:
                blocks += [torch.zeros(512, dtype=torch.uint8, device="cuda") for _ in range(512)]
    torch.cuda.synchronize()
    return blocks


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", [*OPERATORS, *MIXERS[:3]])
def test_training_replays_after_other_lengths(name, backend):
    packed = name in OPERATORS
    training = partial(operator_training if packed else mixer_training, name, backend, packed)
    tokens, step = training(OTHER_LENGTHS + 20)
    graph, found, stream = captured(step)
    for length in range(3, 3 + OTHER_LENGTHS):
        training(length)[1]()
    held = overwritten_free_memory(stream)
    tokens.detach().normal_()
    graph.replay()
    del held
    assert_agree(found, step(), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", MIXERS[:3])
def test_decoding_replays_after_other_slots(name, backend):
    (cache, tokens, step), (eager_cache, eager_tokens, eager) = (decoding(name, backend) for _ in range(2))
    graph, y, stream = captured(step)
    eager()
    other = StateCache(OTHER_LENGTHS)
    for slot in range(OTHER_LENGTHS):
        other.batch([slot], [1]).slot_table(tokens.device)
    held = overwritten_free_memory(stream)
    for _ in range(2):
        eager_tokens.copy_(tokens.normal_())
        graph.replay()
        assert_agree({"y": y}, {"y": eager()}, 1e-5)
    del held
    assert_agree(*(dict(enumerate(own.states.values())) for own in (cache, eager_cache)), 1e-5)
