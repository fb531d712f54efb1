"""The Hyena mixer of StripedHyena 1 and 2: `x2 * (filter(x1 * v) + D * x1 * v)`."""

from typing import Any

from torch import Tensor

from ssm_megatron.mixers import cached_ops
from ssm_megatron.mixers.base import Mixer, Projections, Weights, project
from ssm_megatron.mixers.hyena.filters import FILTERS
from ssm_megatron.mixers.hyena.settings import HyenaConfig
from ssm_megatron.mixers.parameters import ParameterSpec, Split, constant, uniform


class Hyena(Mixer, settings=HyenaConfig):
    """`Hyena(hidden_size, HyenaConfig(...), cp=None, backend="auto")`."""

    settings: HyenaConfig

    def build(self, projections: Projections) -> None:
        settings, size = self.settings, self.hidden_size
        name, *others = settings.filter_names
        if others:
            raise ValueError(f"one mixer has one filter, not {settings.filter_names}; pick one with for_layer(index)")
        self.in_proj = projections.column(size, 3 * size, settings.in_proj_bias)
        self.conv1d = Weights(3 * size // self.tp_size, 1, settings.conv_width, bias=settings.conv_bias)
        self.filter = FILTERS[name](size, getattr(settings, name), self.tp_group)
        self.filter_specs = self.filter.specs  # a wrapper may take the filter's place
        self.out_proj = projections.row(size, size, settings.out_proj_bias)

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        size, conv_fill = self.hidden_size, uniform(self.settings.conv_width**-0.5)
        rows = Split.evenly(3 * size) if self.settings.interleave else Split({"x2": size, "x1": size, "v": size})
        by_head = (self.settings.interleave,) * 3 if self.settings.interleave else ()
        return {
            "in_proj.weight": ParameterSpec(rows, projections.column_fill, rows=by_head),
            "in_proj.bias": ParameterSpec(rows, constant(0)),
            "conv1d.weight": ParameterSpec(rows, conv_fill),
            "conv1d.bias": ParameterSpec(rows, conv_fill),
            **{f"filter.{name}": spec for name, spec in self.filter_specs.items()},
            "out_proj.weight": ParameterSpec(Split.evenly(size, dim=1), projections.row_fill),
            "out_proj.bias": ParameterSpec(None, constant(0)),
        }

    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        streams = project(self.in_proj, hidden).transpose(0, 1)
        weight, bias = self.conv1d()
        streams = cached_ops.causal_conv(streams, weight[:, 0], bias, **sequence)
        head_dim = self.settings.interleave or self.hidden_size // self.tp_size
        x2, x1, v = streams.unflatten(-1, (-1, 3, head_dim)).unbind(-2)
        y = x2 * self.filter((x1 * v).flatten(2), **sequence).view_as(x2)
        return project(self.out_proj, y.flatten(2).transpose(0, 1).contiguous())
