"""What every sequence operator does around its kernel: choose the layout, and supply the states."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.ops.backends.derivatives import FirstOrder, link
from ssm_megatron.ops.backends.interface import Gradients, Scan, compute_dtype
from ssm_megatron.parallel.context import ContextParallel, Placement, without_padding
from ssm_megatron.parallel.regroup import regrouping
from ssm_megatron.parallel.state_scan import LocalRelay, StateScan
from ssm_megatron.parallel.transitions import Transition

Result = tuple[Tensor, Tensor | None]


def run_on_segments(
    operator: Callable[..., Result],
    tokens: dict[str, Tensor | None],
    mask: Tensor | None,
    placement: Placement,
    cp: ContextParallel | None,
    bytes_per_cut: int,
) -> Result:
    """Calls `operator(placement, **tokens)` on the cheaper layout, with masked tokens out of the table."""
    present = [tensor for tensor in tokens.values() if tensor is not None]
    device = present[0].device
    moved = regrouping(placement, cp, present, bytes_per_cut)
    if moved is not None:
        tokens = {name: None if tensor is None else moved.there(tensor) for name, tensor in tokens.items()}
        mask = None if mask is None else moved.there(mask.to(torch.uint8)).bool()
        placement = moved.placement
    with on_device(device):
        y, leaving = operator(without_padding(placement, mask, device), **tokens)
    return y if moved is None else moved.back(y), leaving


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Kernels launch on the current device, and choose their own precision whatever autocast says."""
    with platforms.made_current(device), platforms.without_autocast(device):
        yield


def run_scan(
    scan: Scan,
    inputs: Any,
    options: Any,
    transition: Transition,
    state: Tensor | None,
    return_state: bool,
    placement: Placement,
) -> Result:
    """`inputs` is the scan's named tuple. Its backward gives all gradients, those of the transition's fields too."""
    dtype = compute_dtype(*inputs, state)
    if dtype != compute_dtype(*inputs):  # only the state is float64
        inputs = inputs._make([inputs[0], inputs[1].to(dtype), *inputs[2:]])
    transition = transition.map(lambda values: values.detach().to(dtype))
    call = (scan, type(inputs), options, transition, return_state, placement)
    return _Scan.apply(call, None if state is None else state.to(dtype), *inputs)


def _relay(placement: Placement, device: torch.device, *arguments: Any) -> LocalRelay | StateScan:
    return LocalRelay(*arguments) if placement.group is None else StateScan(placement, device, *arguments)


class _Scan(FirstOrder):
    """One node for the kernel and its exchange, so every rank that runs backward joins the exchange."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], state: Tensor | None, *tensors: Tensor | None) -> Result:
        scan, inputs_type, options, transition, return_state, placement = call
        inputs, fields = inputs_type(*tensors), vars(transition).values()
        ctx.call = scan, inputs_type, options, type(transition), len(fields), placement
        relay = _relay(placement, inputs[0].device, transition, state, return_state)
        y, kept = scan.forward(inputs, options, placement.segments, relay)
        ctx.save_for_backward(link(state), relay.effect, *fields, *inputs, *kept)
        ctx.has_state = state is not None
        # Autograd forbids changing an output in place if it is a view, and detaching hides that.
        return y.detach(), None if relay.result is None else relay.result.detach()

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], dy: Tensor, d_leaving: Tensor | None) -> Gradients:
        scan, inputs_type, options, transition_type, fields, placement = ctx.call
        _, effect, *saved = saved
        end = fields + len(inputs_type._fields)
        inputs, kept = inputs_type(*saved[fields:end]), tuple(saved[end:])
        relay = _relay(placement, dy.device, transition_type(*saved[:fields]), d_leaving, ctx.has_state, effect)
        with on_device(dy.device):
            gradients = scan.backward(inputs, options, placement.segments, relay, kept, dy)
        return None, relay.result, *gradients
