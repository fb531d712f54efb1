"""LFM2's gated short convolution: `C * conv(B * x)`, with no activation."""

from typing import Any

from torch import Tensor

from ssm_megatron.mixers import cached_ops
from ssm_megatron.mixers.base import Mixer, Projections, Weights, project
from ssm_megatron.mixers.parameters import ParameterSpec, Split, constant, uniform
from ssm_megatron.mixers.short_conv.settings import ShortConvConfig


class ShortConv(Mixer, settings=ShortConvConfig):
    """`ShortConv(hidden_size, ShortConvConfig(...), cp=None, backend="auto")`."""

    settings: ShortConvConfig

    def build(self, projections: Projections) -> None:
        settings, size = self.settings, self.hidden_size
        self.in_proj = projections.column(size, 3 * size, settings.projection_bias)
        self.conv1d = Weights(size // self.tp_size, 1, settings.conv_width, bias=settings.conv_bias)
        self.out_proj = projections.row(size, size, settings.projection_bias)

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        size, conv_fill = self.hidden_size, uniform(self.settings.conv_width**-0.5)
        rows = Split({"B": size, "C": size, "x": size})
        return {
            "in_proj.weight": ParameterSpec(rows, projections.column_fill),
            "in_proj.bias": ParameterSpec(rows, constant(0)),
            "conv1d.weight": ParameterSpec(Split.evenly(size), conv_fill),
            "conv1d.bias": ParameterSpec(Split.evenly(size), conv_fill),
            "out_proj.weight": ParameterSpec(Split.evenly(size, dim=1), projections.row_fill),
            "out_proj.bias": ParameterSpec(None, constant(0)),
        }

    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        B, C, x = project(self.in_proj, hidden).chunk(3, -1)
        weight, bias = self.conv1d()
        convolved = cached_ops.causal_conv((B * x).transpose(0, 1), weight[:, 0], bias, **sequence)
        return project(self.out_proj, (C * convolved.transpose(0, 1)).contiguous())
