"""Stand-ins for Transformer Engine's operators on lists of tensors."""

import torch

from support.simulator.transformer_engine.calling import kernel


def _columns(lists):
    assert lists[0] and all(tensor.is_contiguous() for tensors in lists for tensor in tensors)
    return zip(*lists, strict=True)


@kernel
def multi_tensor_l2norm(chunk, overflow, lists, per_tensor=False):
    squares = torch.stack([tensor.float().square().sum() for (tensor,) in _columns(lists)])
    if not squares.isfinite().all():
        overflow.fill_(1)
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt() if per_tensor else torch.empty(0)


@kernel
def multi_tensor_scale(chunk, overflow, lists, scale):
    for source, target in _columns(lists):
        if not source.isfinite().all():
            overflow.fill_(1)
        target.copy_(source.float() * scale)


@kernel
def multi_tensor_scale_tensor(chunk, overflow, lists, scale):
    multi_tensor_scale.__wrapped__(chunk, overflow, lists, scale.item())


@kernel
def multi_tensor_adam(chunk, overflow, lists, lr, first, second, eps, step, decoupled, corrects, decay):
    for gradient, narrow, mean, square, *master in _columns(lists):
        weight = master[0] if master else narrow
        gradient = gradient.float() if decoupled else gradient.float() + decay * weight
        mean.lerp_(gradient, 1 - first)
        square.lerp_(gradient.square(), 1 - second)
        change = (mean / (1 - corrects * first**step)) / ((square / (1 - corrects * second**step)).sqrt() + eps)
        weight.sub_(lr * (change + decay * weight if decoupled else change))
        narrow.copy_(weight)
