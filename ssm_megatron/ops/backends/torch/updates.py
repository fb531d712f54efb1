"""The decode steps of `ssm_megatron.ops.updates`, with no read on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import ModalInputs, ScanInputs, ScanOptions, by_channel, compute_dtype
from ssm_megatron.ops.backends.modes import Modes


def conv_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    positions: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    length, capacity, halo = x.shape[1], state.shape[1], weight.shape[1] - 1
    old = _read(state, slots)
    if positions is None:
        history = old[:, capacity - halo :]
        new = torch.cat([old, x.to(old.dtype)], 1)[:, length:]
    else:
        history = old.gather(1, _ring_places(old, positions, -halo, 0))
        first_kept = max(0, length - capacity)
        new = old.scatter(1, _ring_places(old, positions, first_kept, length), x[:, first_kept:].to(old.dtype))

    dtype = compute_dtype(state, x, weight, bias)
    inputs, taps = torch.cat([history.to(dtype), x.to(dtype)], 1), by_channel(weight, x.shape[2]).to(dtype)
    y = (inputs.unfold(1, halo + 1, 1) * taps).sum(-1) if length else inputs[:, :0]
    if bias is not None:
        y += bias
    _write(state, slots, old, new)
    return _without_padding(F.silu(y) if silu else y, slots).to(x.dtype)


def scan_update(state: Tensor, inputs: ScanInputs, options: ScanOptions, slots: Tensor | None) -> Tensor:
    x, dt, A, B, C, D, z, dt_bias = inputs
    dtype = compute_dtype(state, x, dt, A, B, C, D, z, dt_bias)
    steps = _broadcastable(dt, 3, dtype)
    if dt_bias is not None:
        steps = steps + _broadcastable(dt_bias, 2, dtype)
    if options.dt_softplus:
        steps = F.softplus(steps, threshold=40)
    if options.dt_limit is not None:
        steps = steps.clamp(*options.dt_limit)
    B, C = (t.to(dtype).repeat_interleave(x.shape[1] // t.shape[1], 1) for t in (B, C))

    old = _read(state, slots)
    decay = torch.exp(steps[..., None] * _broadcastable(A, 3, dtype))
    new = (old * decay).addcmul_((steps * x)[..., None], B[:, :, None])
    y = (new @ C[..., None]).squeeze(-1)
    if D is not None:
        y.addcmul_(x, _broadcastable(D, 2, dtype))
    if z is not None:
        y *= F.silu(z.to(dtype))
    _write(state, slots, old, new)
    return _without_padding(y, slots).to(x.dtype)


def modal_update(state: Tensor, inputs: ModalInputs, slots: Tensor | None) -> Tensor:
    x, log_poles, residues, D = inputs
    dtype = compute_dtype(state, x, log_poles, residues, D)
    modes = Modes(log_poles.to(dtype), residues.to(dtype))
    old = _read(state, slots)
    grouped = x.to(dtype).unflatten(1, (modes.groups, -1, 1))
    new = modes.decay(modes.ages(1, 2))[0].times(old.flatten(2).unflatten(1, (modes.groups, -1)))
    new = new + grouped * modes.unit[:, None]
    y = (new * modes.readout[:, None]).sum(-1).flatten(1)
    if D is not None:
        y.addcmul_(x, D)
    _write(state, slots, old, new.reshape(old.shape))
    return _without_padding(y[..., None], slots)[..., 0].to(x.dtype)


def _broadcastable(values: Tensor, dims: int, dtype: torch.dtype) -> Tensor:
    """Adds trailing axes up to `dims` and undoes `expand`, so that a value shared by a head is worked on once."""
    distinct = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]
    return distinct.to(dtype)[(..., *[None] * (dims - values.dim()))]


def _ring_places(rings: Tensor, positions: Tensor, start: int, end: int) -> Tensor:
    """[B,end-start,C]: where tokens `start` to `end`, counted from `positions`, lie in `rings` [B,T,C]."""
    places = (positions[:, None].long() + torch.arange(start, end, device=rings.device)) % rings.shape[1]
    return places[..., None].expand(-1, -1, rings.shape[2])


def _read(cache: Tensor, slots: Tensor | None) -> Tensor:
    return cache if slots is None else cache[slots.clamp(min=0)]


def _write(cache: Tensor, slots: Tensor | None, old: Tensor, new: Tensor) -> None:
    if slots is None:
        cache.copy_(new)
        return
    # Dropping the padding rows would need the host. Each repeats a real row's write instead, so that their order
    # does not matter. With no real row, they all write back what they read.
    real = slots >= 0
    sources = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    cache[slots.clamp(min=0)[sources]] = torch.where(real.any(), new.to(cache.dtype)[sources], old)


def _without_padding(y: Tensor, slots: Tensor | None) -> Tensor:
    return y if slots is None else y.masked_fill((slots < 0)[:, None, None], 0)
