"""Mamba-3's scan on Mamba-2's chunked products.

Three things make it Mamba-2's. B and C are turned by the running sum of the angles, in place of the state, which
gives each head keys of its own. Later tokens see a token's write with the weight `own + late`: its own share of the
trapezoid, and the next token's share of it. And a token's R ranks are R rows of a chunk, which read only the rows of
earlier tokens. What a token reads of its own write is added apart.

K chunks, Q tokens in each, F angles.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, compute_dtype
from ssm_megatron.ops.backends.torch.chunking import Chunking, chunking
from ssm_megatron.ops.backends.torch.slots import read_slots, write_slots, zero_padding
from ssm_megatron.ops.mamba3.interface import (
    Mamba3Inputs,
    Mamba3Options,
    by_head,
    joined_state,
    split_state,
    stored_token,
    written_by,
)
from ssm_megatron.ops.mamba3.relays import TurningGradients, TurningSummaries
from ssm_megatron.ops.mamba3.transition import turned
from ssm_megatron.ops.ssd.chunked import Chunked, Paths, chunk_size
from ssm_megatron.parallel.segments import Segments


class _Chunked(Chunked):
    def __init__(self, inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments) -> None:
        self.dtype, self.ranks = dtype, ranks = compute_dtype(*inputs), inputs.x.shape[2]
        size = chunk_size(options.chunk_size, segments, inputs.x, inputs.B, ranks)
        self.chunks = chunks = chunking(segments, size, inputs.x.device)
        self.z = None if inputs.z is None else self.rows(inputs.z)

        # These are [K,H,Q], and the angles [K,Q,F].
        factors = (chunks.rows(t, dtype).mT.contiguous() for t in (inputs.dt, inputs.A, inputs.trapezoid))
        self.dt, self.A, self.trapezoid = factors
        self.angles, self.log_decay = chunks.rows(inputs.angles, dtype), self.dt * self.A
        self.own = self.trapezoid * self.dt
        steps = self.own + _shifted((1 - self.trapezoid) * self.dt, -1, chunks.last)
        phases, self.segment_angles = _phases(self.dt[..., None] * (self.angles / math.tau)[:, None], chunks)
        self.cos, self.sin = phases.cos()[:, :, :, None], phases.sin()[:, :, :, None]

        self.keys, self.queries = self._turned(inputs.B, inputs.B_bias), self._turned(inputs.C, inputs.C_bias)
        self.own_scores = self.queries @ self.keys.mT  # [K,H,Q,R,R]
        token_of_row = torch.arange(size * ranks, device=steps.device) // ranks
        self.is_read = token_of_row < token_of_row[:, None]
        super().__init__(
            *(chunks, self.rows(inputs.x), self.keys.flatten(2, 3), self.queries.flatten(2, 3)),
            steps[..., None].expand(-1, -1, -1, ranks).flatten(2),
            F.pad(self.log_decay[..., None], (0, ranks - 1)).flatten(2),  # a token decays at its first row
            None if inputs.D is None else inputs.D.to(dtype)[:, None],
        )

    def masked_(self, scores: Tensor) -> Tensor:
        return torch.where(self.is_read, scores, scores.new_zeros(()), out=scores)

    def rows(self, tokens: Tensor) -> Tensor:
        """[B,L,R,H,P] to [K,QR,H,P]."""
        return self.chunks.rows(tokens, self.dtype).flatten(1, 2)

    def from_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return self.chunks.from_rows(rows.unflatten(1, (-1, self.ranks)), dtype)

    def by_token(self, rows: Tensor) -> Tensor:
        """[K,QR,H,P] as a view [K,H,Q,R,P]."""
        return rows.transpose(1, 2).unflatten(2, (-1, self.ranks))

    def _turned(self, keys: Tensor, bias: Tensor | None) -> Tensor:
        """[B,L,R,G,N] to [K,H,Q,R,N]."""
        grouped = self.chunks.rows(keys, self.dtype).permute(0, 3, 1, 2, 4)[:, :, None]
        by_member = grouped.expand(-1, -1, self.dt.shape[1] // keys.shape[3], -1, -1, -1)
        keys = by_member.clone(memory_format=torch.contiguous_format).flatten(1, 2)
        return _turn_(keys if bias is None else keys.add_(bias[:, None]), self.cos, self.sin)

    def outputs_within_chunks(self, relay: Relay | None = None) -> Tensor:
        y = super().outputs_within_chunks(relay)
        _add_mixed(self.by_token(y), self.own_scores * self.own[..., None, None], self.by_token(self.x))
        return y


class _Paths(Paths):
    def __init__(self, data: _Chunked, relay: Relay, entering: Tensor | None, d_gated: Tensor) -> None:
        self.crossing = torch.zeros_like(data.cos[:, :, 0, 0])  # [K,H,F]: the torque of the paths into each chunk
        super().__init__(data, TurningGradients(relay, lambda: data.segment_angles), entering, d_gated)

    def add_from_earlier_chunks(self, states: Tensor) -> None:
        super().add_from_earlier_chunks(states)
        self.crossing -= _torque(states, self.d_carry.added, self.crossing.shape[2])

    def add_to_later_chunks(self, states: Tensor | None, d_states: Tensor) -> None:
        super().add_to_later_chunks(states, d_states)
        if states is not None:
            self.crossing -= self.data.decays.total * _torque(states, d_states, self.crossing.shape[2])


def _shifted(values: Tensor, shift: int, edges: Tensor) -> Tensor:
    """[K,H,Q], one token later or earlier. The chunks at the `edges` of segments take nothing from their neighbours."""
    moved = torch.cat([values[:, :, -shift:], values[:, :, :-shift]], 2)
    wrapped = moved[:, :, 0 if shift > 0 else -1]
    wrapped.copy_(torch.cat([wrapped[-shift:], wrapped[:-shift]]).index_fill_(0, edges, 0))
    return moved


def _phases(turns: Tensor, chunks: Chunking) -> tuple[Tensor, Tensor]:
    """The angle from a segment's start to each token [K,H,Q,F] and to its end [S,H,F], from each token's `turns`.

    Whole turns are dropped at each stage, so the angle between two tokens is as accurate late in a segment as early.
    """
    within = _wrap_(turns).cumsum(2)
    before = torch.zeros_like(within[:, :, 0])
    for earlier, later, _ in chunks.links:
        before[later] = _wrap_(before[earlier] + within[earlier, :, -1])
    phases = _wrap_(within.add_(before[:, :, None])).mul_(math.tau)
    return phases, phases[chunks.last, :, -1]


def _wrap_(turns: Tensor) -> Tensor:
    return turns.sub_(turns.round())


def _pairs(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return values[..., 0 : 2 * count : 2], values[..., 1 : 2 * count : 2]


def _turn_(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = _pairs(values, cos.shape[-1])
    moved = real * sin
    real.mul_(cos).addcmul_(imaginary, sin, value=-1)
    imaginary.mul_(cos).add_(moved)
    return values


def _torque(values: Tensor, gradient: Tensor, count: int) -> Tensor:
    """The derivative with respect to an angle by which each pair of `values` turns, summed over their rows."""
    (real, imaginary), (d_real, d_imaginary) = _pairs(values, count), _pairs(gradient, count)
    return (real * d_imaginary).addcmul_(imaginary, d_real, value=-1).sum(-2)


def _add_mixed(total: Tensor, weights: Tensor, values: Tensor) -> None:
    """`total += weights @ values` for matrices of R rows, which are too small for a matrix product's overhead."""
    for rank in range(values.shape[-2]):
        total.addcmul_(weights[..., rank, None], values[..., rank, None, :])


def forward(inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    data = _Chunked(inputs, options, segments)
    y, entering = data.forward(TurningSummaries(relay, lambda: data.segment_angles), data.log_decay)
    return data.from_rows(y, inputs.x.dtype), (entering,)


def backward(
    inputs: Mamba3Inputs, options: Mamba3Options, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    data, (entering,) = _Chunked(inputs, options, segments), kept
    chunks, count, paths = data.chunks, inputs.angles.shape[2], _Paths(data, relay, entering, data.rows(dy))

    # A token's angle turns all tokens from it on. Starting anew from each chunk's state keeps errors from adding up.
    d_keys, d_queries = paths.dB.view_as(data.keys), paths.dC.view_as(data.keys)
    torques = _torque(data.keys, d_keys, count).add_(_torque(data.queries, d_queries, count))
    d_angles = paths.crossing[:, :, None] - F.pad(torques[:, :, :-1].cumsum(2), (0, 0, 1, 0))

    own, dy_by_token = data.own[..., None, None], data.by_token(paths.dy)
    pairs = dy_by_token @ data.by_token(data.x).mT
    _add_mixed(data.by_token(paths.dx), (data.own_scores * own).mT, dy_by_token)
    _add_mixed(d_queries, pairs * own, data.keys)
    _add_mixed(d_keys, (pairs * own).mT, data.queries)
    d_steps, d_log_decay = paths.d_steps.unflatten(2, (-1, data.ranks)).sum(3), paths.d_log_decay[..., :: data.ranks]
    d_own, d_late = d_steps + (pairs * data.own_scores).sum((3, 4)), _shifted(d_steps, 1, chunks.first)
    d_dt = d_own * data.trapezoid + d_late * (1 - data.trapezoid) + d_log_decay * data.A
    d_dt += (d_angles * data.angles[:, None]).sum(3)

    def of_keys(gradient: Tensor, like: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        gradient = _turn_(gradient, data.cos, -data.sin)
        by_group = gradient.unflatten(1, (like.shape[3], -1)).sum(2).permute(0, 2, 3, 1, 4)
        return chunks.from_rows(by_group, like.dtype), None if bias is None else gradient.sum((0, 2))

    def of_factors(gradient: Tensor) -> Tensor:
        return chunks.from_rows(gradient.mT, data.dtype)

    (dB, dB_bias), (dC, dC_bias) = of_keys(d_keys, inputs.B, inputs.B_bias), of_keys(d_queries, inputs.C, inputs.C_bias)
    return (
        *(data.from_rows(paths.dx, inputs.x.dtype), of_factors(d_dt), of_factors(d_log_decay * data.dt), dB, dC),
        of_factors((d_own - d_late) * data.dt),
        chunks.from_rows(d_angles.mul_(data.dt[..., None]).sum(1), data.dtype),
        None if inputs.D is None else paths.dD.sum(1),
        None if paths.dz is None else data.from_rows(paths.dz, data.dtype),
        *(dB_bias, dC_bias),
    )


def step(state: Tensor, inputs: Mamba3Inputs, slots: Tensor | None) -> Tensor:
    dtype, (heads, head_dim) = compute_dtype(state, *inputs), inputs.x.shape[2:]
    dt, trapezoid, old = inputs.dt.to(dtype), inputs.trapezoid.to(dtype), read_slots(state, slots)
    matrix, before = split_state(old.to(dtype), head_dim, inputs.B.shape[3])
    token = stored_token(inputs.x, inputs.B, inputs.B_bias, dtype)

    matrix = matrix + written_by(before, head_dim, (1 - trapezoid) * dt)
    matrix = turned(matrix, -dt[..., None, None] * inputs.angles[:, None, None])
    matrix = written_by(token, head_dim, trapezoid * dt).addcmul_(matrix, (dt * inputs.A).exp()[..., None, None])
    y = (by_head(inputs.C, inputs.C_bias, heads, dtype) @ matrix.mT).transpose(1, 2).contiguous()
    if inputs.D is not None:
        y.addcmul_(inputs.x, inputs.D[:, None])
    if inputs.z is not None:
        y *= F.silu(inputs.z.to(dtype))
    write_slots(state, slots, old, joined_state(matrix, token))
    return zero_padding(y.flatten(1, 2), slots).to(inputs.x.dtype)
