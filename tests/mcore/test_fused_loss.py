"""The fused cross entropy, traced by torch.compile and run without its code generator, against float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ssm_megatron.mcore.loss import fused_cross_entropy
from support.ranks import run_ranks

# Each allows one rounding to the type, so that a gradient which passed through bfloat16 fails the other two.
TOLERANCE = {torch.float32: 1e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def _compare():
    torch.manual_seed(0)
    torch.compiler.set_stance(force_backend="aot_eager")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for dtype, tolerance in TOLERANCE.items():
        torch.compiler.reset()
        for length in (7, 12, 9):
            # Ranks lie far apart, and far beyond what `exp` can take.
            whole = (3 * torch.randn(length, 2, 24) + 100 + torch.arange(24) / 2).to(dtype)
            labels, weights = torch.arange(2 * length).view(2, length) * 11 % 24, torch.rand(2, length)
            exact, own = whole.double().requires_grad_(), whole.chunk(ranks, -1)[rank].clone().requires_grad_()
            expected = F.cross_entropy(exact.permute(1, 2, 0), labels, reduction="none")
            with torch._dynamo.config.patch(error_on_recompile=length == 9):  # the second length's kernels take any
                found = fused_cross_entropy(labels, own.clone(), group=dist.group.WORLD)
                found.backward(weights)
            expected.backward(weights.double())
            torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-6)
            gradient = exact.grad.chunk(ranks, -1)[rank]
            torch.testing.assert_close(own.grad.double(), gradient, rtol=tolerance, atol=2e-7)


@pytest.mark.slow
def test_loss_and_gradient_keep_the_accuracy_of_their_type():
    run_ranks(1, _compare)
    run_ranks(2, _compare)


def _differentiate_twice():
    torch.compiler.set_stance("force_eager")
    logits = torch.randn(3, 1, 4, requires_grad=True)
    loss = fused_cross_entropy(torch.tensor([[0, 1, 2]]), logits.square(), group=dist.group.WORLD)
    (gradient,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(gradient.sum(), logits)


def test_a_second_derivative_raises():
    run_ranks(1, _differentiate_twice)
