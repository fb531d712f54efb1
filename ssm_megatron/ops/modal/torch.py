"""The modal convolution: a Toeplitz product inside each chunk, and the modes' state between chunks.

K chunks of Q tokens, G groups of c channels, M numbers in a channel's state. No filter longer than Q is made.
Tokens are [G,cK,Q] and states [G,cK,M], so that each product is one contiguous matrix for each group.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, compute_dtype
from ssm_megatron.ops.backends.torch.blocks import sized_for_a_cache
from ssm_megatron.ops.backends.torch.chunking import Carry, Chunking, chunking, fitted_size
from ssm_megatron.ops.backends.torch.slots import read_slots, write_slots, zero_padding
from ssm_megatron.ops.modal.modes import ModalInputs, Modes
from ssm_megatron.parallel.segments import Segments
from ssm_megatron.parallel.transitions import Decay


class _Tables:
    """The three matrices of a chunk for each group, and each chunk's decay. All are differentiable."""

    def __init__(self, chunks: Chunking, log_poles: Tensor, residues: Tensor, skip: Tensor | None) -> None:
        modes, size = Modes(log_poles, residues), chunks.size
        self.write, self.read, taps = modes.of_chunk(size)
        if skip is not None:
            taps = taps + F.pad(skip[:, None], (0, size - 1))
        self.toeplitz = F.pad(taps, (size - 1, 0)).unfold(1, size, 1).flip(1)  # [G,j,i]
        decay = modes.decay(chunks.distinct_sizes.to(log_poles.dtype))
        self.decays = [  # of `Decay`, [K,G,1,M]
            part.expand(chunks.count, -1, -1, -1) if len(part) == 1 else part[chunks.size_index]
            for part in (decay.same, decay.swapped)
            if part is not None
        ]


class _Layout:
    def __init__(self, inputs: ModalInputs, segments: Segments) -> None:
        self.dtype, self.groups = compute_dtype(*inputs), len(inputs.log_poles)
        # Short chunks have less arithmetic and more states, which pays on a CPU if those are small.
        is_short = sized_for_a_cache(inputs.x.device) and inputs.log_poles[0].numel() <= 16
        self.chunks = chunking(segments, fitted_size(segments, 32 if is_short else 64), inputs.x.device)
        # Where each channel has a filter of its own, D is just part of the first tap.
        self.skip_in_taps = inputs.D is not None and self.groups == inputs.x.shape[2]

    def split(self, tokens: Tensor) -> Tensor:
        """[B,L,C] to [G,cK,Q]."""
        return self.by_group(_transposed(self.chunks.rows(tokens, self.dtype)))

    def merge(self, by_group: Tensor) -> Tensor:
        return self.chunks.from_rows(_transposed(self.by_chunk(by_group).flatten(1, 2)), self.dtype)

    def by_group(self, by_chunk: Tensor) -> Tensor:
        """[K,C,a] or [K,G,c,a] to a contiguous [G,cK,a]."""
        return by_chunk.movedim(0, -2).contiguous().view(self.groups, -1, by_chunk.shape[-1])

    def by_chunk(self, by_group: Tensor) -> Tensor:
        """[G,cK,a] to a view [K,G,c,a]."""
        return by_group.unflatten(1, (-1, self.chunks.count)).movedim(2, 0)

    def carry(self, added: Tensor, decay: Decay, reverse: bool = False) -> Carry:
        by_chunk = self.by_chunk(added)
        carry = Carry(self.chunks, decay, by_chunk.shape[1:], reverse)
        carry.added.copy_(by_chunk)
        return carry

    def finish(self, carry: Carry, incoming: Tensor | None) -> Tensor:
        return self.by_group(carry.finish(None if incoming is None else incoming.unflatten(1, (self.groups, -1))))

    def rolled(self, tokens: Tensor, sign: int) -> Tensor:
        """With a sign of 1, a short chunk's last token moves to the last index, which `write` takes it to be in."""
        short, size = self.chunks.short, self.chunks.size
        if not short.numel():
            return tokens
        indices = (torch.arange(size, device=tokens.device) + sign * self.chunks.sizes[short, None]) % size
        by_channel = tokens.view(-1, self.chunks.count, size)
        ends = by_channel[:, short]
        return by_channel.index_copy(1, short, ends.gather(2, indices.expand_as(ends))).view(tokens.shape)


def _transposed(matrices: Tensor) -> Tensor:
    """[K,a,b] to [K,b,a]. On a CPU, shuffling an image's channels is that copy, at three times the speed of `mT`'s."""
    if matrices.device.type != "cpu":
        return matrices.mT
    count, rows, columns = matrices.shape
    image = matrices.contiguous().view(1, 1, count, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(image, rows).permute(0, 2, 3, 1).reshape(count, columns, rows)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.baddbmm_(left, right) if total.device.type == "cpu" else total.add_(left @ right)


def forward(inputs: ModalInputs, options: None, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    layout = _Layout(inputs, segments)
    chunks, dtype = layout.chunks, layout.dtype
    tables = _Tables(
        chunks, inputs.log_poles.to(dtype), inputs.residues.to(dtype), inputs.D if layout.skip_in_taps else None
    )
    x = layout.split(inputs.x)
    carry = layout.carry(layout.rolled(x, 1) @ tables.write, Decay(*tables.decays))
    if relay.wants_summary:
        relay.send(carry.summary().flatten(1, 2), chunks.sum_by_segment(chunks.sizes.to(dtype))[:, None, None])
    y = x @ tables.toeplitz
    if inputs.D is not None and not layout.skip_in_taps:
        y.view(len(inputs.D), -1).addcmul_(x.view(len(inputs.D), -1), inputs.D.to(dtype)[:, None])
    states = layout.finish(carry, relay.receive())
    return layout.merge(_add_product(y, states, tables.read.mT)).to(inputs.x.dtype), (states,)


def backward(
    inputs: ModalInputs, options: None, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    layout, (states,) = _Layout(inputs, segments), kept
    assert states is not None
    with torch.enable_grad():
        leaves = [t.detach().to(layout.dtype).requires_grad_() for t in (inputs.log_poles, inputs.residues)]
        tables = _Tables(layout.chunks, leaves[0], leaves[1], inputs.D if layout.skip_in_taps else None)
    same, *swapped = tables.decays
    dy = layout.split(dy)
    carry = layout.carry(dy @ tables.read, Decay(same, *(-part for part in swapped)), reverse=True)
    if relay.wants_summary:
        relay.send(carry.summary().flatten(1, 2))

    x = layout.split(inputs.x)
    dx, d_toeplitz, d_read, dD = dy @ tables.toeplitz.mT, x.mT @ dy, dy.mT @ states, None
    if layout.skip_in_taps:
        dD = d_toeplitz.diagonal(0, 1, 2).sum(1)
    elif inputs.D is not None:
        dx.view(len(inputs.D), -1).addcmul_(dy.view(len(inputs.D), -1), inputs.D.to(layout.dtype)[:, None])
        dD = (dy * x).view(len(inputs.D), -1).sum(1)

    d_states = layout.finish(carry, relay.receive())
    if layout.chunks.short.numel():
        dx += layout.rolled(d_states @ tables.write.mT, -1)
    else:
        _add_product(dx, d_states, tables.write.mT)
    d_write = layout.rolled(x, 1).mT @ d_states
    decayed = [states, *(states.unflatten(2, (-1, 2)).flip(3).flatten(2) for _ in swapped)]
    d_decays = [layout.by_chunk(d_states * part).sum_to_size(same.shape) for part in decayed]
    d_modes = torch.autograd.grad(
        (tables.write, tables.read, tables.toeplitz, *tables.decays), leaves, (d_write, d_read, d_toeplitz, *d_decays)
    )
    return layout.merge(dx), *d_modes, dD


def step(state: Tensor, inputs: ModalInputs, slots: Tensor | None) -> Tensor:
    x, log_poles, residues, D = inputs
    dtype = compute_dtype(state, x, log_poles, residues, D)
    modes = Modes(log_poles.to(dtype), residues.to(dtype))
    old = read_slots(state, slots)
    grouped = x.to(dtype).unflatten(1, (modes.groups, -1, 1))
    new = modes.decay(modes.ages(1, 2))[0].times(old.flatten(2).unflatten(1, (modes.groups, -1)))
    new = new + grouped * modes.unit[:, None]
    y = (new * modes.readout[:, None]).sum(-1).flatten(1)
    if D is not None:
        y.addcmul_(x, D)
    write_slots(state, slots, old, new.reshape(old.shape))
    return zero_padding(y[..., None], slots)[..., 0].to(x.dtype)
