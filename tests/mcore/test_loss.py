"""The loss in pieces against float64. Compiled, it is traced by torch.compile and run without its code generator."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ssm_megatron.mcore import loss
from support.problems import assert_agree
from support.ranks import run_ranks
from support.storages import Storages

# Each allows one rounding to the type, so that a gradient which passed through bfloat16 fails the other two.
TOLERANCE = {torch.float32: 1e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def _losses(hidden, weight, labels, compiled=False, vocab_size=None):
    group = dist.group.WORLD
    vocab_size = vocab_size or len(weight) * group.size()
    return loss.cross_entropy_in_pieces(hidden, weight, labels, vocab_size=vocab_size, group=group, compiled=compiled)


def _in_pieces_of(tokens):
    loss.PIECE_LOGITS["host"], loss.LEAST_PIECE_TOKENS = 1, tokens


def _keeps_the_accuracy_of_its_type(dtype, compiled):
    """The weight is the identity, so the hidden states are the logits."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    weight = torch.eye(24, dtype=dtype).chunk(ranks)[rank]
    _in_pieces_of(8)
    for length in (7, 11, 9):
        # Ranks lie far apart, and far beyond what `exp` can take.
        whole = (3 * torch.randn(length, 2, 24) + 100 + torch.arange(24) / 2).to(dtype)
        labels, weights = torch.arange(2 * length).view(2, length) * 11 % 24, torch.rand(2, length)
        exact, own = whole.double().requires_grad_(), whole.clone().requires_grad_()
        expected = F.cross_entropy(exact.permute(1, 2, 0), labels, reduction="none")
        with torch._dynamo.config.patch(error_on_recompile=length == 9):  # the second length's kernels take any
            found = _losses(own, weight, labels, compiled)
            found.backward(weights)
        expected.backward(weights.double())
        torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-6)
        gradients = (t.grad.chunk(ranks, -1)[rank].double() for t in (own, exact))
        torch.testing.assert_close(*gradients, rtol=TOLERANCE[dtype], atol=2e-7)


def _sums_many_pieces_under_a_loss_scale(dtype):
    """Summed in bfloat16, these 256 pieces would be 3% out. Unscaled, float16 would round most gradients to 0."""
    rank, ranks, scale = dist.get_rank(), dist.get_world_size(), 2.0**16
    hidden, table = torch.rand(512, 1, 8).to(dtype), torch.randn(24, 8).to(dtype)
    labels, weights = torch.randint(3, (1, 512)), torch.rand(1, 512) * 2**-22
    exact = [t.double().requires_grad_() for t in (hidden, table)]
    own = [t.clone().requires_grad_() for t in (hidden, table.chunk(ranks)[rank])]
    _in_pieces_of(2)
    found = _losses(*own, labels, vocab_size=21)
    found.backward(weights * scale)
    expected = F.cross_entropy((exact[0] @ exact[1][:21].T).permute(1, 2, 0), labels, reduction="none")
    expected.backward(weights.double() * scale)
    dist.all_reduce(d_hidden := own[0].grad.float())
    assert_agree(
        {"loss": found, "hidden": d_hidden, "weight": own[1].grad},
        {"loss": expected, "hidden": exact[0].grad, "weight": exact[1].grad.chunk(ranks)[rank]},
        2 * TOLERANCE[dtype],
    )


def _compare(compiled_types):
    torch.manual_seed(0)
    torch.compiler.set_stance(force_backend="aot_eager")
    for dtype in TOLERANCE:
        _sums_many_pieces_under_a_loss_scale(dtype)
        _keeps_the_accuracy_of_its_type(dtype, False)
    for dtype in compiled_types:
        torch.compiler.reset()
        _keeps_the_accuracy_of_its_type(dtype, True)


@pytest.mark.slow
def test_loss_and_gradients_keep_the_accuracy_of_their_type():
    run_ranks(1, _compare, list(TOLERANCE))
    run_ranks(2, _compare, [])


def _peaks():
    def peak(tokens):
        hidden, weight = torch.randn(tokens, 1, 8, requires_grad=True), torch.randn(4096, 8, requires_grad=True)
        labels = torch.zeros(1, tokens, dtype=torch.long)
        with Storages() as storages:
            _losses(hidden, weight, labels).sum().backward()
        return storages.peak

    return peak(2048), peak(8192)


def test_only_a_piece_of_the_logits_is_held():
    for short, long in run_ranks(2, _peaks):
        assert long - short < 0.01 * 4 * 4096 * (8192 - 2048)


def _misused():
    hidden, weight = torch.randn(3, 1, 4, requires_grad=True), torch.eye(4)
    (gradient,) = torch.autograd.grad(
        _losses(hidden, weight, torch.tensor([[0, 1, 2]])).sum(), hidden, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(gradient.sum(), hidden)
    with pytest.raises(ValueError, match=r"labels are \[3, 1\], and the tokens \[1, 3\]"):
        _losses(hidden, weight, torch.tensor([[0], [1], [2]]))


def test_a_second_derivative_and_transposed_labels_raise():
    run_ranks(1, _misused)
