from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.arguments import Shapes
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.interface import compute_dtype
from ssm_megatron.ops.compiling import compilable, compilable_step, state_dtype
from ssm_megatron.ops.dispatch import Operator
from ssm_megatron.ops.long_conv.torch import Convolve, FftOptions
from ssm_megatron.ops.modal import fft
from ssm_megatron.ops.modal.modes import ModalInputs
from ssm_megatron.ops.sequence import Result, on_device, run_on_segments, run_scan
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.transitions import Rate

MODAL_CONV = Operator("modal_conv", __package__)
MODAL_UPDATE = Operator("modal_update", __package__, ("torch", "triton"))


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
    inputs, state_pattern = _checked(shapes, x, log_poles, residues, D)
    if method not in ("chunked", "fft"):
        raise shapes.error(f"method must be 'chunked' or 'fft', not {method!r}")
    if convolve is not None and method != "fft":
        raise shapes.error("convolve needs method='fft'")
    placement = shapes.locate(x, cu_seqlens, mask, cp)
    shapes.check_optional("state", state, state_pattern)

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


@compilable_step
def modal_update(
    state: Tensor,
    x: Tensor,
    log_poles: Tensor,
    residues: Tensor,
    *,
    D: Tensor | None = None,
    slots: Tensor | None = None,
    backend: str | Backend = "auto",
) -> Tensor:
    """One token of `modal_conv`, which advances `state` [S,C,N]. Returns y [B,C].

    x [B,C]. log_poles, residues [G,N]; or real pairs [G,N,2], with state [S,C,N,2]. D [C].
    """
    shapes = Shapes("modal_update")
    shapes.check("x", x, "B C")
    shapes.check_slots(slots)
    inputs, state_pattern = _checked(shapes, x, log_poles, residues, D)
    shapes.check("state", state, state_pattern)

    kernels = MODAL_UPDATE.select(backend, *inputs, state, state_size=shapes["N"])
    with on_device(x.device):
        return kernels.step(state, inputs, slots)


def _checked(
    shapes: Shapes, x: Tensor, log_poles: Tensor, residues: Tensor, D: Tensor | None
) -> tuple[ModalInputs, str]:
    """The kernels' inputs, and the pattern of a state in the same form as the poles."""
    shapes.sizes["parts"] = 2
    shapes.check("log_poles", log_poles, "G N", "G N parts")
    form = "N parts" if log_poles.dim() == 3 else "N"
    shapes.check("residues", residues, f"G {form}")
    shapes.check_divides("G", "C")
    shapes.check_optional("D", D, "C")
    in_parts = (shapes["G"], shapes["N"], -1)
    return ModalInputs(x, log_poles.reshape(in_parts), residues.reshape(in_parts), D), f"S C {form}"
