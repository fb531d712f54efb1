"""The Mamba-2 functions of `mamba_ssm`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.dropins.conv import convolve_documents
from ssm_megatron.dropins.documents import Documents
from ssm_megatron.dropins.norm import rmsnorm_fn
from ssm_megatron.ops.arguments import Shapes


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`ops.ssd` with documents labelled by seq_idx [B,L].

    Returns y, followed by those that are asked for: the final states [B,H,P,N], and the states [S,H,P,N] of the
    documents in `cu_seqlens`.
    """
    shapes = Shapes("mamba_chunk_scan_combined")
    # Checked here, since flattening the rows would hide a mismatch.
    shapes.check("x", x, "B L H P")
    shapes.check("dt", dt, "B L H")
    shapes.check("B", B, "B L G N")
    shapes.check("C", C, "B L G N")
    shapes.check_optional("z", z, "B L H P")
    _check_states(shapes, initial_states, state_dtype)
    if return_varlen_states and cu_seqlens is None:
        raise shapes.error("return_varlen_states needs cu_seqlens")
    documents = Documents(shapes, seq_idx)
    listed = [] if cu_seqlens is None else documents.find(shapes, cu_seqlens)

    y, leaving = documents.run(
        ops.ssd,
        {"x": x, "dt": dt, "B": B, "C": C, "z": z},
        initial_states,
        A=A,
        D=D,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        chunk_size=chunk_size,
        return_state=return_final_states or return_varlen_states,
    )
    if leaving is None:
        return y.contiguous()
    results = [y.contiguous()]
    if return_final_states:
        results.append(documents.final_states(leaving))
    if return_varlen_states:
        zeros_last = torch.cat([leaving, torch.zeros_like(leaving[:1])]).to(state_dtype or C.dtype)
        results.append(zeros_last[[-1 if index is None else index for index in listed]])
    return tuple(results)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int | None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A Mamba-2 mixer after its input projection. Returns y, or (y, the scan's final states [B,H,P,N]).

    The channels of zxbcdt [B,L,2M+2HP+2GN+H] are an MLP's gate and value (M >= 0 each), z, x, B, C and dt.
    conv1d_weight [HP+2GN,W] filters x, B and C. Without `outproj_weight`, y is [B,L,M+HP].
    """
    shapes = Shapes("mamba_split_conv1d_scan_combined")
    mlp_size = _measure_projection(shapes, zxbcdt, conv1d_weight, D, headdim, ngroups)
    _check_states(shapes, initial_states, state_dtype)
    if outproj_bias is not None and outproj_weight is None:
        raise shapes.error("outproj_bias needs outproj_weight")
    heads, inner, keys = shapes["H"], shapes["H"] * shapes["P"], ngroups * shapes["N"]
    documents = Documents(shapes, seq_idx)

    mlp_gate, mlp_value, z, xBC, dt = zxbcdt.split([mlp_size, mlp_size, inner, inner + 2 * keys, heads], -1)
    xBC, _ = convolve_documents(documents, xBC, conv1d_weight, conv1d_bias, activation)
    x, B, C = xBC.split([inner, keys, keys], -1)
    tokens = {
        "x": x.unflatten(-1, (heads, -1)),
        "dt": dt,
        "B": B.unflatten(-1, (ngroups, -1)),
        "C": C.unflatten(-1, (ngroups, -1)),
        "z": z.unflatten(-1, (heads, -1)) if rmsnorm_weight is None else None,
    }
    y, leaving = documents.run(
        ops.ssd,
        tokens,
        initial_states,
        A=A,
        D=D,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=dt_limit,
        chunk_size=chunk_size,
        return_state=return_final_states,
    )
    y = y.flatten(2).contiguous()
    if rmsnorm_weight is not None:
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, inner // ngroups, norm_before_gate)
    if mlp_size:
        y = torch.cat([F.silu(mlp_gate) * mlp_value, y], -1)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return y if leaving is None else (y, documents.final_states(leaving))


def _measure_projection(
    shapes: Shapes, zxbcdt: Tensor, conv1d_weight: Tensor, D: Tensor, headdim: int | None, groups: int
) -> int:
    """Puts B, L, H, P and N into `shapes`, and returns the MLP's size."""
    shapes.check("zxbcdt", zxbcdt, "B L projected")
    shapes.check("conv1d_weight", conv1d_weight, "filtered W")
    if headdim is not None:
        shapes.sizes["P"] = headdim
    shapes.check("D", D, "H", "H P")
    if "P" not in shapes.sizes:
        raise shapes.error("headdim is needed when D is [H]")
    heads, inner = shapes["H"], shapes["H"] * shapes["P"]
    if groups < 1 or heads % groups:
        raise shapes.error(f"ngroups={groups} must divide H={heads}")
    shapes.sizes["N"], odd = divmod(shapes["filtered"] - inner, 2 * groups)
    if odd or shapes["N"] < 1:
        raise shapes.error(f"conv1d_weight must have HP + 2GN = {inner} + {2 * groups}N rows, not {shapes['filtered']}")
    scanned = inner + shapes["filtered"] + heads
    mlp_size, odd = divmod(shapes["projected"] - scanned, 2)
    if odd or mlp_size < 0:
        raise shapes.error(f"zxbcdt must have {scanned} channels, plus twice an MLP's, not {shapes['projected']}")
    return mlp_size


def _check_states(shapes: Shapes, initial_states: Tensor | None, state_dtype: torch.dtype | None) -> None:
    shapes.check_optional("initial_states", initial_states, "B H P N")
    # The state is carried between chunks in float32, which is at least what any of these asks for.
    if state_dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise shapes.error(f"state_dtype must be float16, bfloat16 or float32, not {state_dtype}")
