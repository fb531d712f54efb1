from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.compiling import compilable, state_dtype
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.long_conv.torch import Convolve, FftOptions
from ssm_megatron.ops.modal import fft
from ssm_megatron.ops.modal.modes import ModalInputs
from ssm_megatron.ops.sequence import Result, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement, locate_tokens
from ssm_megatron.parallel.transitions import Rate

MODAL_CONV = Operator("modal_conv", __package__)


def _empty_state(sequences: int, x: Tensor, log_poles: Tensor, **others: Any) -> Tensor:
    dtype = state_dtype(x, log_poles, *others.values())
    return x.new_empty(sequences, x.shape[-1], *log_poles.shape[1:], dtype=dtype)


@compilable(_empty_state)
def modal_conv(
    x: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    *,
    D: Tensor | None = None,
    method: str = "chunked",
    convolve: Convolve | None = None,
    state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Boundaries | None = None,
    mask: Tensor | None = None,
    cp: ContextParallel | None = None,
    backend: str | Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Hyena's long convolution with a sum of exponentials. Returns (y, leaving state or None).

        h = exp(log_poles) h + x
        y = Re(sum(residues * h)) + D x

    x [B,L,C]. log_poles, residues [G,N], shared by neighbouring channels: both real, both complex, or both
    real pairs [G,N,2]. D [C]. state [S,C,N], in the same form as the poles.
    The "fft" method writes the filter out, and is the same on every backend. `convolve` replaces its
    transform: it takes inputs [B,C,L] and taps [C,L], as FlashFFTConv does.
    """
    shapes = Shapes("modal_conv")
    shapes.check("x", x, "B L C")
    named = {"log_poles": log_poles, "residues": residues, "state": state}
    complex_ones = [name for name, tensor in named.items() if isinstance(tensor, Tensor) and tensor.is_complex()]
    if complex_ones:
        if len(complex_ones) < 2 + (state is not None):
            raise shapes.error(f"log_poles, residues and state must all be complex, not just {', '.join(complex_ones)}")
        log_poles, residues = (torch.view_as_real(t.resolve_conj()) for t in (log_poles, residues))
        state = None if state is None else torch.view_as_real(state.resolve_conj())
    shapes.sizes["parts"] = 2
    shapes.check("log_poles", log_poles, "G N", "G N parts")
    form = "N parts" if log_poles.dim() == 3 else "N"
    shapes.check("residues", residues, f"G {form}")
    shapes.check_divides("G", "C")
    shapes.check_optional("D", D, "C")
    shapes.check_mask(mask)
    if method not in ("chunked", "fft"):
        raise shapes.error(f"method must be 'chunked' or 'fft', not {method!r}")
    if convolve is not None and method != "fft":
        raise shapes.error("convolve needs method='fft'")
    placement = locate_tokens(x, cu_seqlens, cp)
    shapes.sizes["S"] = placement.sequences
    shapes.check_optional("state", state, f"S C {form}")

    in_parts = (shapes["G"], shapes["N"], -1)
    inputs = ModalInputs(x, log_poles.reshape(in_parts), residues.reshape(in_parts), D)
    kernels = MODAL_CONV.select(backend, *inputs, state, state_size=shapes["N"])
    kernel, options = (fft.modal_conv, FftOptions(convolve, x.dtype)) if method == "fft" else (kernels, None)
    rate = Rate.of_poles(inputs.log_poles.detach().repeat_interleave(shapes["C"] // shapes["G"], 0))
    flat_state = None if state is None else state.flatten(2)

    def scan(placement: Placement, x: Tensor) -> Result:
        return run_scan(kernel, inputs._replace(x=x), options, rate, flat_state, return_state, placement)

    state_bytes = rate.real.numel() * compute_dtype(*inputs, state).itemsize
    y, leaving = run_on_segments(scan, {"x": x}, mask, placement, cp, 2 * state_bytes)
    if leaving is not None:
        leaving = leaving.unflatten(2, log_poles.shape[1:]).contiguous()
    return y, torch.view_as_complex(leaving) if complex_ones and leaving is not None else leaving
