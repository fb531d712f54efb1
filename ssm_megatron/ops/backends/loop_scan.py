"""Makes a `Scan` of a differentiable function of one segment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, compute_dtype
from ssm_megatron.parallel.segments import Segments, Span

# (inputs, options, span, entering state, whether outputs are wanted) to (outputs, leaving state, effect).
Loop = Callable[[Any, Any, Span, Tensor | None, bool], tuple[Tensor, Tensor, Tensor]]


class LoopScan:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def forward(self, inputs: Any, options: Any, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
        wide = _widen(inputs)
        if relay.wants_summary:
            _, summary, effects = self._run(wide, options, segments, None, outputs=False)
            relay.send(summary, effects)
        entering = relay.receive()
        y, _, _ = self._run(wide, options, segments, entering)
        return y.to(inputs[0].dtype), (entering,)

    def backward(
        self, inputs: Any, options: Any, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
    ) -> Gradients:
        with torch.enable_grad():
            wide = inputs._make(t if t is None else t.detach().requires_grad_() for t in _widen(inputs))
            entering = None if kept[0] is None else kept[0].detach().requires_grad_()
            y, leaving, _ = self._run(wide, options, segments, entering)
            objective = (y * dy).sum()
            if relay.wants_summary:
                assert entering is not None
                relay.send(*_gradients(objective, [entering]))
            if (d_leaving := relay.receive()) is not None:
                objective = objective + (leaving * d_leaving).sum()
            gradients = iter(_gradients(objective, [t for t in wide if t is not None]))
        return tuple(None if t is None else next(gradients) for t in wide)

    def _run(
        self, inputs: Any, options: Any, segments: Segments, entering: Tensor | None, outputs: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        y = torch.zeros_like(inputs[0])
        leaving, effects = [], []
        for index, span in enumerate(segments.spans):
            read, state, effect = self.loop(
                inputs, options, span, None if entering is None else entering[index], outputs
            )
            y[span.row, span.start : span.end] = read
            leaving.append(state)
            effects.append(effect)
        return y, torch.stack(leaving), torch.stack(effects)


def _widen(inputs: Any) -> Any:
    dtype = compute_dtype(*inputs)
    return inputs._make(None if t is None else t.to(dtype) for t in inputs)


def _gradients(objective: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    if not objective.requires_grad:  # no token at all
        return tuple(torch.zeros_like(t) for t in tensors)
    return torch.autograd.grad(objective, tensors, retain_graph=True, materialize_grads=True)
