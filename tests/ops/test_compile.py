"""`torch.compile(fullgraph=True)` of the operators, against eager calls and the float64 reference."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ssm_megatron import ops
from ssm_megatron.ops import compiling
from ssm_megatron.ops.ssd import torch as ssd
from ssm_megatron.parallel import ContextParallel
from support import steps
from support.compiler import Whole, compiled_targets, fresh_compiler  # noqa: F401
from support.problems import (
    SEQUENCE_PROBLEMS,
    TOLERANCE,
    assert_agree,
    conv_problem,
    long_conv_problem,
    modal_problem,
    norm_problem,
    ssd_problem,
)
from support.ranks import run_ranks
from support.targets import Target

OPERATORS = SEQUENCE_PROBLEMS | {
    "long-conv": long_conv_problem,
    "norm": lambda rows, length: norm_problem((rows, length, 24), group_size=12, eps=0.1),
}
TORCH = Target("torch", "cpu")


def check(operator, problem, target=TORCH, dtype=torch.float32):
    """The compiled operator runs the same kernels, so it gives the same bits."""
    problem = problem.rounded(dtype)
    found = replace(problem, operator=operator).solve(*target)
    assert_agree(found, problem.solve(*target), 1e-6 * (target.device == "cuda"))
    assert_agree(found, problem.truth(), TOLERANCE[dtype])


@pytest.mark.slow
@compiled_targets
@pytest.mark.parametrize("name", OPERATORS)
def test_one_graph_serves_every_length(target, name):
    problems = [OPERATORS[name](2, length) for length in (5, 3)]
    operator = Whole(problems[0].operator, target.device)
    for problem in problems:
        check(operator, problem, target, torch.bfloat16 if target.backend == "triton" else torch.float32)
    assert operator.compiled == [True, False]


@pytest.mark.parametrize("name", ["conv", "ssd", "long-conv"])
def test_one_graph_serves_all_documents_and_masks(name):
    operator = Whole(OPERATORS[name]().operator)
    for documents in ([5, 0, 9, 2], [7, 3], [1, 1, 30]):
        mask = torch.arange(sum(documents))[None] >= len(documents) // 2
        check(operator, OPERATORS[name](documents=documents, mask=mask))
    assert operator.compiled == [True, False, False]


def test_options_as_lists_pairs_and_defaults():
    operator = Whole(ops.ssd, dynamic=None)
    for documents in ([5, 4], [3, 8], [20, 2]):
        problem = ssd_problem(documents=documents, extras=False, states=False, dt_limit=(0.01, 0.2), chunk_size=4)
        check(operator, problem.with_options(cu_seqlens=[0, documents[0], sum(documents)]), dtype=torch.bfloat16)
    assert operator.compiled == [True, True, False]  # by default, torch first assumes that sizes are fixed


def test_complex_poles_and_a_wide_state():
    problem = modal_problem()
    arguments = {name: torch.view_as_complex(problem.shared[name]) for name in ("log_poles", "residues", "state")}
    x, found = problem.tokens["x"].float(), []
    for operator in (ops.modal_conv, Whole(ops.modal_conv)):
        leaves = {name: t.clone().requires_grad_() for name, t in arguments.items()}
        y, leaving = operator(x, **leaves, return_state=True)
        found.append([y, leaving, *torch.autograd.grad(y.sum() + leaving.conj().imag.sum(), list(leaves.values()))])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
@compiled_targets
@pytest.mark.parametrize("name", ["conv", "ssd", "mamba3", "modal-complex", "delta"])
def test_decode_steps(target, name):
    problem = steps.STEP_PROBLEMS[name]
    step = Whole(steps._STEPS[problem.operator], target.device)
    with mock.patch.dict(steps._STEPS, {problem.operator: step}):
        steps.check_steps(problem, target)
    assert step.compiled[0] and not step.compiled[-1]


def called_directly(problem, target):
    """The custom ops of forward and backward, and their shared arguments."""
    name = "long_conv" if "taps" in problem.shared else problem.operator.__name__
    forward, backward = (getattr(torch.ops.ssm_megatron, name + end).default for end in ("", "_backward"))
    given = {name: t.float().to(target.device) for name, t in (problem.tokens | problem.shared).items()}
    defaults = {"eps": 1e-5, "method": "chunked", "backend": target.backend}
    flags = dict.fromkeys(("dt_softplus", "norm_before_gate"), False)
    values = flags | defaults | problem.options | given
    return forward, backward, [values.get(each.name) for each in forward._schema.arguments[:-1]], list(given)


@compiled_targets
@pytest.mark.parametrize("name", OPERATORS)
def test_the_graph_may_overwrite_inputs_and_results(target, name):
    """Inductor reuses the memory of what it will compute again for backward, or needs no more."""
    forward, backward, arguments, wanted = called_directly(OPERATORS[name](2, 5), target)
    copies = [value.clone() if torch.is_tensor(value) else value for value in arguments]
    *outputs, ticket = forward(*arguments, True)
    d_outputs = [torch.randn_like(output) for output in outputs]
    first = backward(*arguments, ticket, d_outputs, wanted)
    expected = [gradient.clone() for gradient in first]
    for tensor in (*filter(torch.is_tensor, arguments), *outputs, *first):
        tensor.fill_(torch.nan)
    torch.testing.assert_close(backward(*copies, ticket, d_outputs, wanted), expected)


@pytest.fixture
def forwards():
    with mock.patch.object(ssd, "forward", wraps=ssd.forward) as forward:
        yield forward


def test_forward_runs_once_and_what_it_saves_dies_with_the_graph(forwards):
    problem, operator = ssd_problem().rounded(torch.float32), Whole(ops.ssd)
    leaves = {name: t.requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
    operator(**leaves, **problem.options)
    gc.collect()
    gc.disable()
    try:
        y = operator(**leaves, **problem.options)[0]
        assert len(compiling._tapes) == 1
        y.sum().backward()
        assert (len(compiling._tapes), forwards.call_count) == (0, 2)
        operator(**leaves, **problem.options)
        assert not compiling._tapes
    finally:
        gc.enable()
    with torch.inference_mode():
        assert torch.equal(operator(**leaves, **problem.options)[0], y)


@pytest.mark.parametrize("how", ["offloaded", "checkpoint outside", "checkpoint inside"])
def test_activations_that_are_not_kept_are_made_again(how, forwards):
    inner = Whole(ops.ssd)

    def offloaded(**arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return inner(**arguments)

    def checkpointed(function):
        return lambda **arguments: checkpoint(function, **arguments, use_reentrant=False)

    ways = {"offloaded": offloaded, "checkpoint outside": checkpointed(inner)}
    operator, kept = ways.get(how) or Whole(checkpointed(ops.ssd)), []

    def watched(**arguments):
        result = operator(**arguments)
        gc.collect()
        kept.append(len(compiling._tapes))
        return result

    check(watched, ssd_problem())
    assert (kept, forwards.call_count) == ([0], 3)  # one is the eager call's


def test_bad_arguments_raise_as_in_eager():
    x, operator = torch.ones(1, 5, 4), Whole(ops.causal_conv)
    with pytest.raises(ValueError, match="causal_conv: G=3 must divide C=4"):
        operator(x, torch.ones(3, 2))
    with pytest.raises(ValueError, match="from 0 to all 5 tokens"):
        operator(x, torch.ones(4, 2), cu_seqlens=torch.tensor([0, 4]))
    with pytest.raises(TypeError, match="unexpected keyword argument 'states'"):
        torch.compile(ops.causal_conv, backend="eager")(x, torch.ones(4, 2), states=x)


def test_a_callers_own_transform_breaks_the_graph():
    def convolve(x, taps):
        size = 2 * x.shape[-1]
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(taps, size))[..., : x.shape[-1]]

    problem = modal_problem(method="fft", convolve=convolve)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="modal_conv cannot be compiled with a `convolve`"):
        check(Whole(ops.modal_conv), problem)
    check(torch.compile(ops.modal_conv, backend="aot_eager"), problem)


def _with_context_ranks():
    alone, problem = dist.new_subgroups(1)[0], conv_problem(length=8).rounded(torch.float32)
    check(Whole(ops.causal_conv), problem.with_options(cp=ContextParallel(alone)))
    shared = problem.with_options(cp=ContextParallel(dist.group.WORLD))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="causal_conv cannot be compiled with context parallelism"):
        replace(shared, operator=Whole(ops.causal_conv)).solve("torch")
    found = replace(shared, operator=torch.compile(ops.causal_conv, backend="aot_eager")).solve("torch")
    assert_agree(found, shared.solve("torch"), 0)


def test_context_parallelism_breaks_the_graph_unless_it_has_one_rank():
    run_ranks(2, _with_context_ranks)
