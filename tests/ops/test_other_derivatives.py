"""Beyond first derivatives in reverse mode, an operator gives the true value or raises."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

from ssm_megatron import ops
from ssm_megatron.ops.backends.splitting import split
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.parallel.tensor import share_out, sum_shares
from support import problems
from support.compiler import fresh_compiler  # noqa: F401
from support.mixers import VARIANTS, build, randomized
from support.ranks import run_ranks
from support.targets import cpu_backends

PROBLEMS = {name: partial(make, 1, 5) for name, make in problems.SEQUENCE_PROBLEMS.items() if name != "wide-conv"}
PROBLEMS["norm"] = partial(problems.norm_problem, (1, 2, 8))
no_second = partial(pytest.raises, NotImplementedError, match="no second derivatives")


def leaves_of(problem):
    problem = problem.rounded(torch.float32)
    return {name: t.requires_grad_() for name, t in (problem.tokens | problem.shared).items()}


def output(problem, backend, leaves):
    result = problem.operator(**leaves, **problem.options, backend=backend)
    return result[0] if isinstance(result, tuple) else result


@cpu_backends
@pytest.mark.parametrize("name", PROBLEMS)
def test_no_path_passes_the_error_by(backend, name):
    """The incoming gradient is constant, and the leaves also reach the objective directly."""
    if name == "norm" and backend in ("reference", "npu"):
        pytest.skip("autograd differentiates these")
    problem = PROBLEMS[name]()
    leaves = leaves_of(problem)
    y = output(problem, backend, leaves)
    first = grad(y.sum(), list(leaves.values()), create_graph=True)
    torch.testing.assert_close(first, grad(y.sum(), list(leaves.values()), retain_graph=True), rtol=0, atol=0)
    for gradient in first:
        for leaf in leaves.values():
            with no_second():
                grad(gradient.sum() + leaf.sum(), leaf, retain_graph=True)


@pytest.mark.parametrize("name", ["mamba2", "mamba2-mlp-branch", "mamba1-jamba", "hyena-complex", "hyena-implicit"])
def test_mixers(name):
    mixer, hidden = randomized(build(VARIANTS[name])), torch.randn(6, 1, 16, requires_grad=True)
    for run in (mixer, partial(checkpoint, mixer, use_reentrant=False)):
        (first,) = grad(run(hidden).square().sum(), hidden, create_graph=True)
        for leaf in (hidden, *mixer.parameters()):
            with no_second():
                grad(first.square().sum(), leaf, retain_graph=True)
    with no_second():
        torch.autograd.functional.jvp(mixer, hidden, hidden)
    with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
        mixer(forward_ad.make_dual(hidden, torch.ones_like(hidden)))
    for transformed in (torch.vmap(mixer), torch.func.jacrev(mixer), torch.func.jacfwd(mixer)):
        with pytest.raises(NotImplementedError, match=r"torch\.func's transforms"):
            transformed(hidden)


def test_a_gradient_that_is_written_to_its_destination():
    whole = torch.randn(1, 5, 8, requires_grad=True)
    (x,), (dx,) = split(whole, [8])
    y, _ = ops.causal_conv(x, torch.randn(8, 3), activation="silu", gradient_out={"x": dx})
    (first,) = grad(y.sum(), whole, create_graph=True)
    with no_second():
        grad(first.sum() + whole.sum(), whole)


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("name", ["conv", "ssd", "selective", "modal", "modal-fft"])
def test_a_batch_of_gradients_is_refused(backend, name):
    """A backward that calls autograd itself would give zeros."""
    problem = PROBLEMS[name]()
    leaves = leaves_of(problem)
    y = output(problem, backend, leaves)
    gradient, directions = partial(grad, y, leaves["x"], retain_graph=True), torch.randn(2, *y.shape)
    for batched in (partial(gradient, is_grads_batched=True), torch.vmap(gradient)):
        with pytest.raises(NotImplementedError, match="is_grads_batched"):
            batched(directions)


@cpu_backends
def test_a_decode_step_refuses_a_tangent(backend):
    with pytest.raises(NotImplementedError, match="no forward-mode"), forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1, 1, 4), torch.ones(1, 1, 4))
        ops.conv_update(torch.zeros(1, 2, 4), x=x, weight=torch.ones(4, 3), backend=backend)


def test_plain_torch_operators_have_them_all():
    shapes = [(1, 4, 2), (1, 4, 2), (2, 3), (2,)]
    x, z, taps, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    norm = partial(ops.gated_rms_norm, backend="reference")
    for operator, inputs in [(ops.long_conv, (x, taps)), (ops.swiglu, (x,)), (norm, (x, weight, z))]:
        assert torch.autograd.gradcheck(operator, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(operator, inputs, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_operators(compiler):
    x, weight = torch.randn(1, 5, 4, requires_grad=True), torch.randn(4, 3)

    def layer(x):
        return ops.causal_conv(x, weight, activation="silu")[0] + x

    compiled = torch.compile(layer, backend=compiler)
    with pytest.raises(RuntimeError, match=r"no autograd formula|double backward|create_graph"):
        (first,) = grad(compiled(x).sum(), x, create_graph=True)
        grad(first.sum() + x.sum(), x)
    with pytest.raises(RuntimeError, match=r"forward.mode"), forward_ad.dual_level():
        compiled(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
    with pytest.raises(NotImplementedError, match="transforms"):
        torch.compile(lambda x: torch.func.jvp(layer, (x,), (x,)), backend=compiler)(x.detach())


def _curvature(y, x):
    (first,) = grad(y.pow(3).sum(), x, create_graph=True)
    return grad(first.square().sum(), x)[0]


def _across_ranks():
    torch.manual_seed(0)
    group, rank = dist.group.WORLD, dist.get_rank()
    cp, x, taps = ContextParallel(group), torch.randn(1, 8, 4).double().requires_grad_(), torch.randn(4, 3).double()
    own = cp.shard(x).detach().requires_grad_()
    expected = cp.shard(_curvature(ops.long_conv(x, taps), x))
    torch.testing.assert_close(_curvature(ops.long_conv(own, taps, cp=cp), own), expected)
    with no_second():
        _curvature(ops.causal_conv(own, taps, cp=cp)[0], own)

    own = x.chunk(2, -1)[rank].detach().requires_grad_()
    norm = partial(ops.gated_rms_norm, backend="reference")
    expected = _curvature(norm(x, taps[:, 0]), x).chunk(2, -1)[rank]
    torch.testing.assert_close(_curvature(norm(own, taps[:, 0].chunk(2)[rank], tp_group=group), own), expected)

    common = share_out(sum_shares(own.sum(-1, keepdim=True), group).sin(), group)
    expected = _curvature(x * x.sum(-1, keepdim=True).sin(), x).chunk(2, -1)[rank]
    torch.testing.assert_close(_curvature(own * common, own), expected)


@pytest.mark.slow
def test_exchanges_between_ranks():
    run_ranks(2, _across_ranks)
