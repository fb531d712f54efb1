"""The modal convolution: a Toeplitz product inside each chunk, and the modes' state between chunks.

K chunks of Q tokens, G groups of c channels, M numbers in a channel's state. No filter longer than Q is made.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.interface import Gradients, ModalInputs, Relay, compute_dtype
from ssm_megatron.backends.modes import Modes
from ssm_megatron.backends.segments import Segments
from ssm_megatron.backends.torch.chunking import Chunking, chunking, fitted_size


class _Tables:
    """The three matrices of a chunk, for each group."""

    def __init__(self, chunks: Chunking, log_poles: Tensor, residues: Tensor) -> None:
        self.chunks, self.modes, size = chunks, Modes(log_poles, residues), chunks.size
        self.write = self.modes.written(self.modes.ages(size - 1, -1, -1)).transpose(0, 1)  # [G,Q,M]
        self.read = self.modes.read(self.modes.ages(1, size + 1)).permute(1, 2, 0)  # [G,M,Q]
        self.toeplitz = F.pad(self.modes.taps(size), (size - 1, 0)).unfold(1, size, 1).flip(1)  # [G,j,i]
        self.decay = self.modes.decay(chunks.distinct_sizes.to(log_poles.dtype))[chunks.size_index]

    def by_group(self, tensor: Tensor) -> Tensor:
        """[K,C,...] to [K,G,c,...]."""
        return tensor.unflatten(1, (self.modes.groups, -1))

    def added(self, x: Tensor) -> Tensor:
        added = _times(x, self.write)
        if (short := self.chunks.short).numel():  # their last token must meet the table's last row
            size = self.chunks.size
            places = (torch.arange(size, device=x.device) + self.chunks.sizes[short, None]) % size
            ends = x[short]
            added = added.index_copy(
                0, short, _times(ends.gather(3, places[:, None, None].expand_as(ends)), self.write)
            )
        return added


def _times(chunks: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("kgca,gab->kgcb", chunks, matrices)


def _chunks(x: Tensor, segments: Segments) -> Chunking:
    return chunking(segments, fitted_size(segments, 64), x.device)


def forward(inputs: ModalInputs, options: None, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    dtype, chunks = compute_dtype(*inputs), _chunks(inputs.x, segments)
    tables = _Tables(chunks, inputs.log_poles.to(dtype), inputs.residues.to(dtype))
    x = tables.by_group(chunks.split(inputs.x, dtype))
    added = tables.added(x)
    if relay.wants_summary:
        elapsed = chunks.sum_by_segment(chunks.sizes.to(dtype))[:, None, None]
        relay.send(chunks.summarize(added, tables.decay).flatten(1, 2), elapsed)
    y = _times(x, tables.toeplitz)
    if inputs.D is not None:
        y.addcmul_(x, inputs.D.to(dtype).reshape(*x.shape[1:3], 1))
    entering = relay.receive()
    states = chunks.carry(added, tables.decay, None if entering is None else tables.by_group(entering))
    y += _times(states, tables.read)
    return chunks.merge(y.flatten(1, 2), inputs.x.dtype), (states,)


def backward(
    inputs: ModalInputs,
    options: None,
    segments: Segments,
    relay: Relay,
    entering: Tensor | None,
    kept: Gradients,
    dy: Tensor,
) -> Gradients:
    dtype, chunks, (states,) = compute_dtype(*inputs), _chunks(inputs.x, segments), kept
    assert states is not None
    with torch.enable_grad():
        log_poles, residues = (t.detach().to(dtype).requires_grad_() for t in (inputs.log_poles, inputs.residues))
        tables = _Tables(chunks, log_poles, residues)
    x, dy = (tables.by_group(chunks.split(t, dtype)) for t in (inputs.x, dy))
    decay = tables.modes.decay(chunks.distinct_sizes.to(dtype), transposed=True)[chunks.size_index]
    d_added = _times(dy, tables.read.mT)
    if relay.wants_summary:
        relay.send(chunks.summarize(d_added, decay, reverse=True).flatten(1, 2))

    dx, dD = _times(dy, tables.toeplitz.mT), None
    d_toeplitz, d_read = (torch.einsum("kgca,kgcb->gab", t, dy) for t in (x, states))
    if inputs.D is not None:
        dx.addcmul_(dy, inputs.D.to(dtype).reshape(*x.shape[1:3], 1))
        dD = (dy * x).sum((0, 3)).flatten()

    d_leaving = relay.receive()
    d_states = chunks.carry(d_added, decay, None if d_leaving is None else tables.by_group(d_leaving), reverse=True)
    with torch.enable_grad():
        leaving = tables.added(x.requires_grad_()) + tables.decay.times(states)
    dx_through_states, *d_modes = torch.autograd.grad(
        (leaving, tables.toeplitz, tables.read), (x, log_poles, residues), (d_states, d_toeplitz, d_read)
    )
    return chunks.merge(dx.add_(dx_through_states).flatten(1, 2), inputs.x.dtype), *d_modes, dD
