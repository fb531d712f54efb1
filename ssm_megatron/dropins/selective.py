"""The Mamba-1 scan of `mamba_ssm`, whose tensors have channels before tokens, and both Mambas' decode step."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.ops.arguments import Shapes


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """u, delta, z [B,C,L]. A [C,N]. D, delta_bias [C]. Returns y [B,C,L], or (y, last state [B,C,N]).

    B and C are each [B,N,L], [B,G,N,L], or [C,N] for all tokens. If A is complex, so is [C,N], the others hold
    (real, imaginary) pairs along 2L, and y takes twice the real part.
    """
    B, C = checked_selections(Shapes("selective_scan_fn"), u, delta, A, B, C, z, delta_bias)
    x, dt, z = u.mT, delta.mT, None if z is None else z.mT

    if A.is_complex():
        steps = dt.double() if delta_bias is None else dt.double() + delta_bias
        y, last = _rotating_scan(x, F.softplus(steps) if delta_softplus else steps, A, B, C, D, z, return_last_state)
    else:
        y, last = ops.selective_scan(
            x, dt, A, B, C, D=D, z=z, dt_bias=delta_bias, dt_softplus=delta_softplus, return_state=return_last_state
        )
    y = y.mT.contiguous()
    return y if last is None else (y, last)


def checked_selections(
    shapes: Shapes, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, z: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Checks the arguments of a scan, and returns B and C as [B,L,G,N], with the same G."""
    shapes.check("u", u, "B C L")
    shapes.check("delta", delta, "B C L")
    shapes.check("A", A.real, "C N")
    shapes.check_optional("z", z, "B C L")
    shapes.check_optional("delta_bias", bias, "C")
    B, C = _by_token(shapes, "B", B, A.is_complex()), _by_token(shapes, "C", C, A.is_complex())
    groups = math.lcm(B.shape[2], C.shape[2])
    return _in_groups(B, groups), _in_groups(C, groups)


def _by_token(shapes: Shapes, name: str, values: Tensor, is_complex: bool) -> Tensor:
    """Any layout of B or C as [B,L,G,N]."""
    if values.dim() == 2:
        if values.is_complex() != is_complex:
            raise shapes.error(f"a constant {name} must be complex if A is, and only then")
        shapes.check(name, values.real, "C N")
        return values.expand(shapes["B"], shapes["L"], -1, -1)
    tokens = "2L" if is_complex else "L"
    shapes.sizes["2L"] = 2 * shapes["L"]
    shapes.sizes.pop("G", None)  # B and C may differ in it
    shapes.check(name, values, f"B N {tokens}", f"B G N {tokens}")
    if values.dim() == 3:
        values = values[:, None]
    else:
        shapes.check_divides("G", "C")
    if is_complex:
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        values = torch.complex(values[..., 0::2], values[..., 1::2])
    return rearrange(values, "b g n l -> b l g n")


def _in_groups(values: Tensor, groups: int) -> Tensor:
    return values if values.shape[2] == groups else values.repeat_interleave(groups // values.shape[2], 2)


def _rotating_scan(
    x: Tensor, steps: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None, return_state: bool
) -> tuple[Tensor, Tensor | None]:
    """The scan for a complex A, as a real one of twice the state size.

    In a frame that turns with each state element only the real decay is left, and B and C carry the rotation.
    `steps` is float64, because the angles grow with the length.
    """
    turn = torch.exp(1j * steps.cumsum(1)[..., None] * A.imag).to(A.dtype)
    written, read = _in_groups(B, len(A)) * turn.conj(), _in_groups(C, len(A)) * turn
    y, turned = ops.selective_scan(
        x,
        steps.to(A.real.dtype),
        A.real.repeat(1, 2),
        torch.cat([written.real, written.imag], -1),
        2 * torch.cat([read.real, -read.imag], -1),
        D=D,
        z=z,
        return_state=return_state,
    )
    return y, None if turned is None else torch.complex(*turned.chunk(2, -1)) * turn[:, -1]


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Advances `state` [S,H,P,N] by one token in place, and returns y [B,H,P].

    x, dt, z [B,H,P]. A [H,P,N]. B, C [B,G,N]. D, dt_bias [H,P]. Each may omit an H or G of 1, and y does if `state`
    does. `state_batch_indices` [B] picks rows of the state; a negative one is padding.
    """
    y = ops.scan_update(
        _with_heads(state, 1, 4),
        _with_heads(x, 1, 3),
        _with_heads(dt, 1, 3),
        _with_heads(A, 0, 3),
        _with_heads(B, 1, 3),
        _with_heads(C, 1, 3),
        D=None if D is None else _with_heads(D, 0, 2),
        z=None if z is None else _with_heads(z, 1, 3),
        dt_bias=None if dt_bias is None else _with_heads(dt_bias, 0, 2),
        dt_softplus=dt_softplus,
        slots=state_batch_indices,
    )
    return y if state.dim() == 4 else y.squeeze(1)


def _with_heads(values: Tensor, axis: int, dims: int) -> Tensor:
    return values.unsqueeze(axis) if values.dim() == dims - 1 else values
