"""The class of the first released guide, word for word. Packages were written from it, so it must keep working."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ssm_megatron.mixers import Mixer, ParameterSpec, Split, cached_ops, project


@dataclass(frozen=True, kw_only=True)
class MinGruConfig:
    expand: int = 2

    def check(self, hidden_size):
        if self.expand < 1:
            raise ValueError(f"expand must be positive, not {self.expand}")

    def tensor_parallel_obstacle(self, hidden_size, ranks):
        channels = self.expand * hidden_size
        return f"it must divide the GRU's {channels} channels" if channels % ranks else None


class MinGru(Mixer, settings=MinGruConfig):
    def build(self, projections):
        self.inner = self.settings.expand * self.hidden_size
        self.in_proj = projections.column(self.hidden_size, 2 * self.inner, False)
        self.gate_bias = torch.nn.Parameter(torch.empty(self.inner // self.tp_size))
        self.out_proj = projections.row(self.inner, self.hidden_size, False)

    def parameter_specs(self, projections):
        def mostly_closed(bias, generator):
            bias.uniform_(-5, 0, generator=generator)

        return {
            "in_proj.weight": ParameterSpec(Split({"gate": self.inner, "v": self.inner}), projections.column_fill),
            "gate_bias": ParameterSpec(Split.evenly(self.inner), mostly_closed, dynamics=True),
            "out_proj.weight": ParameterSpec(Split.evenly(self.inner, dim=1), projections.row_fill),
        }

    def mix(self, hidden, **sequence):
        gate, v = project(self.in_proj, hidden).transpose(0, 1).chunk(2, -1)  # operators take the batch first
        gate = gate + self.gate_bias
        step, ones = F.softplus(gate), torch.ones_like(gate[..., :1])
        rate = -gate.new_ones(gate.shape[-1], 1)  # exp(-step) is 1 - g
        y = cached_ops.selective_scan(v * gate.sigmoid() / step, step, rate, ones, ones, **sequence)
        return project(self.out_proj, y.transpose(0, 1).to(hidden.dtype).contiguous())
