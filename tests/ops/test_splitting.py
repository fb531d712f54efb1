"""A split's parts may have their gradients written in place, and it stays an ordinary split whatever happens."""

import pytest
import torch

from ssm_megatron.ops.backends.splitting import claim_gradient, split


class Square(torch.autograd.Function):
    claims = 0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        place = claim_gradient(x)
        Square.claims += place is not None
        return 2 * x * dy if place is None else place.copy_(2 * x * dy)


USES = {
    "each once": (lambda a, b, c: [Square.apply(t) for t in (a, b, c)], 3),
    "through views": (lambda a, b, c: [Square.apply(a.transpose(0, 1).unflatten(2, (2, 2))), b * 3, c], 1),
    "one twice, one never": (lambda a, b, c: [Square.apply(a), Square.apply(a) * 2, Square.apply(b)], 2),
    "slices": (lambda a, b, c: [Square.apply(a[..., :2]), Square.apply(b[1:]), Square.apply(c[:1].expand(5, 3, 1))], 0),
    "turned round": (lambda a, b, c: [Square.apply(b).transpose(1, 2) + b, Square.apply(a)], 2),
}


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("use", USES)
def test_gradients_are_a_plain_splits(use, order):
    (outputs, claims), found = USES[use], []
    leaf = torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0)).permute(order).contiguous().requires_grad_()
    for cut in (lambda whole, sizes: whole.split(sizes, -1), split):
        a, _, b, c = cut((leaf * 2).permute(order), [4, 0, 3, 1])
        loss, Square.claims = sum(t.sin().sum() for t in outputs(a, b, c)), 0
        found.append([torch.autograd.grad(loss * scale, leaf, retain_graph=True)[0] for scale in (1, 3)])
    torch.testing.assert_close(found[1], found[0])
    assert Square.claims == 2 * claims


def test_a_backward_that_stops_short_spoils_no_later_one():
    leaf = torch.arange(6.0).view(2, 3).requires_grad_()
    a, b = split(leaf * 1, [2, 1])
    loss = Square.apply(a).sum() + Square.apply(b).sum()
    torch.autograd.grad(5 * loss, a, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, leaf)[0], 2 * leaf)
