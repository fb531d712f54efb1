"""A split's parts may have their gradients written in place, and it stays an ordinary split whatever happens."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ssm_megatron import ops
from ssm_megatron.ops.backends.splitting import split


class Square(torch.autograd.Function):
    claims = 0

    @staticmethod
    def forward(ctx, x, destination):
        ctx.save_for_backward(x)
        ctx.destination = destination
        return x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = ctx.destination(x) if ctx.destination else None
        Square.claims += dx is not None
        return 2 * x * dy if dx is None else dx.copy_(2 * x * dy), None


square = Square.apply
USES = {  # of the parts a, b and c, with the destinations d
    "each once": (lambda a, b, c, d: list(map(square, (a, b, c), d)), 3),
    "through views": (lambda a, b, c, d: [square(a.transpose(0, 1).unflatten(2, (2, 2)), d[0]), b * 3, c], 1),
    "one twice, one never": (lambda a, b, c, d: [square(a, d[0]), square(a, d[0]) * 2, square(b, d[1])], 2),
    "slices": (lambda a, b, c, d: list(map(square, (a[..., :2], b[1:], c[:1].expand(5, 3, 1)), d)), 0),
    "turned round": (lambda a, b, c, d: [square(b, d[1]).transpose(1, 2) + b, square(a, d[0])], 2),
    "another part's destination": (lambda a, b, c, d: [square(b[..., :1], d[2]), square(a[..., 1:], d[1])], 0),
}


def plain_split(whole, sizes):
    return whole.split(sizes, -1), [None] * len(sizes)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("use", USES)
def test_gradients_are_a_plain_splits(use, order):
    (outputs, claims), found = USES[use], []
    leaf = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0)).permute(order).contiguous().requires_grad_()
    for cut in (plain_split, split):
        (a, _, b, c), (da, _, db, dc) = cut((leaf * 2).permute(order), [4, 0, 3, 1])
        loss, Square.claims = sum(t.sin().sum() for t in outputs(a, b, c, (da, db, dc))), 0
        found.append([torch.autograd.grad(loss * scale, leaf, retain_graph=True)[0] for scale in (1, 3)])
    torch.testing.assert_close(found[1], found[0])
    assert Square.claims == 2 * claims


def test_a_backward_that_stops_short_spoils_no_later_one():
    leaf = torch.arange(6.0).view(2, 3).requires_grad_()
    (a, b), (da, db) = split(leaf * 1, [2, 1])
    loss = square(a, da).sum() + square(b, db).sum()
    torch.autograd.grad(5 * loss, a, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, leaf)[0], 2 * leaf)


def test_recomputed_parts_reach_the_first_passes_buffer(monkeypatch):
    monkeypatch.delattr(torch, "cat")
    leaf = torch.arange(6.0).view(2, 3).requires_grad_()
    loss = checkpoint(lambda: sum(t.sum() for t in map(square, *split(leaf * 1, [2, 1]))), use_reentrant=False)
    assert torch.equal(torch.autograd.grad(loss, leaf)[0], 2 * leaf)


@pytest.mark.parametrize("gradient_out", [{"weight": None}, {"x": torch.ones(1, 2, 1)}], ids=["name", "tensor"])
def test_a_wrong_destination_is_named(gradient_out):
    with pytest.raises(
        ValueError, match=f"gradient_out maps x to destinations from `split`; see its '{min(gradient_out)}'"
    ):
        ops.causal_conv(torch.ones(1, 2, 1), torch.ones(1, 2), gradient_out=gradient_out)
