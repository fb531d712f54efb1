"""The Mamba-3 mixer. Parameter names, shapes and row order are mamba-ssm's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.mixers import cached_ops
from ssm_megatron.mixers.base import Mixer, Projections, Weights, float32_parameter, project
from ssm_megatron.mixers.dynamics import widened
from ssm_megatron.mixers.mamba3.settings import Mamba3Config
from ssm_megatron.mixers.parameters import ParameterSpec, Split, constant, log_uniform_steps
from ssm_megatron.ops.backends.splitting import split
from ssm_megatron.parallel.tensor import join_with_neighbours, share_out


class Mamba3(Mixer, settings=Mamba3Config):
    """`Mamba3(hidden_size, Mamba3Config(...), cp=None, backend="auto")`.

    With H heads of P channels, G groups, a state size of N and a rank of R, its parameters are:

    - `in_proj.weight`, whose rows are z and x (H P each), B and C (R G N each), dt, A and the trapezoid (H each), and
      the angles, which all heads share;
    - `B_norm.weight` and `C_norm.weight` [N], `B_bias` and `C_bias` [H,R,N], and `dt_bias` and `D` [H];
    - if R is above 1, `mimo_x`, `mimo_z` and `mimo_o` [H,R,P], which scale each rank's input, gate and output;
    - with `output_norm`, `norm.weight` [H P]; and `out_proj.weight`.
    """

    settings: Mamba3Config

    def build(self, projections: Projections) -> None:
        settings = self.settings
        inner, heads = (size // self.tp_size for size in settings.sizes(self.hidden_size))
        self.rows = Split(settings.projected_rows(self.hidden_size))
        self.in_proj = projections.column(self.hidden_size, self.rows.size, False)
        self.dt_bias, self.D = float32_parameter(heads), float32_parameter(heads)
        self.B_bias, self.C_bias = (float32_parameter(heads, settings.rank, settings.state_size) for _ in "BC")
        self.B_norm, self.C_norm = Weights(settings.state_size), Weights(settings.state_size)
        if settings.rank > 1:
            scales = (nn.Parameter(torch.empty(heads, settings.rank, settings.head_dim)) for _ in "xzo")
            self.mimo_x, self.mimo_z, self.mimo_o = scales
        self.norm = Weights(inner) if settings.output_norm else None
        self.out_proj = projections.row(inner * self.tp_size, self.hidden_size, False)

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        settings = self.settings
        inner, heads = settings.sizes(self.hidden_size)
        by_head = Split.evenly(heads)
        return {
            "in_proj.weight": ParameterSpec(self.rows, projections.column_fill),
            "dt_bias": ParameterSpec(by_head, log_uniform_steps(*settings.dt_init_range), dynamics=True),
            **dict.fromkeys(("D", "B_bias", "C_bias"), ParameterSpec(by_head, constant(1), dynamics=True)),
            **dict.fromkeys(("B_norm.weight", "C_norm.weight"), ParameterSpec(None, constant(1))),
            **dict.fromkeys(("mimo_x", "mimo_o"), ParameterSpec(by_head, constant(1 / settings.rank))),
            "mimo_z": ParameterSpec(by_head, constant(1)),
            "norm.weight": ParameterSpec(Split.evenly(inner), constant(1)),
            "out_proj.weight": ParameterSpec(Split.evenly(inner, dim=1), projections.row_fill),
        }

    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        settings = self.settings
        inner, _, *keys, heads, _, _, angle_rows = self.rows.shares(self.tp_size)
        sizes = [inner, inner, sum(keys), 3 * heads, angle_rows]
        (z, x, BC, selections, angles), (dz, dx, *_) = split(project(self.in_proj, hidden), sizes)

        # Ranks that share a group each hold some of its rows, and all ranks some of the angles', as in Mamba-2.
        BC = join_with_neighbours(BC, self.tp_group, max(1, self.tp_size // settings.groups), parts=len(keys))
        B, C = BC.unflatten(-1, (2, settings.rank, -1, settings.state_size)).unbind(2)
        angles = math.pi * widened(join_with_neighbours(angles, self.tp_group, self.tp_size)).tanh()
        dt, A, trapezoid = widened(selections).chunk(3, -1)
        x, z = (t.unflatten(-1, (1, heads, -1)) for t in (x, z))
        if settings.rank > 1:
            x, z, dx, dz = _scaled(x, self.mimo_x), _scaled(z, self.mimo_z), None, None

        tokens = [x, F.softplus(dt + self.dt_bias), -self._rate(A), self._keys(B, self.B_norm)]
        tokens += [self._keys(C, self.C_norm), trapezoid.sigmoid(), angles]
        y = cached_ops.mamba3(
            *(t.transpose(0, 1) for t in tokens),  # the operators take the batch first
            D=self.D,
            z=z.transpose(0, 1) if self.norm is None else None,
            B_bias=self._in_pairs(self.B_bias),
            C_bias=self._in_pairs(self.C_bias),
            chunk_size=settings.chunk_size,
            gradient_out={"x": dx, "z": dz},
            **sequence,
        ).transpose(0, 1)

        if self.norm is not None:
            y = ops.gated_rms_norm(
                y.flatten(3),
                self.norm()[0],
                z.flatten(3),
                eps=settings.norm_eps,
                group_size=settings.head_dim,
                norm_before_gate=True,
                backend=self.backend,
                gradient_out={"z": dz},
            ).view(y.shape)
        if settings.rank > 1:
            y = _scaled(y, self.mimo_o).sum(2)
        return project(self.out_proj, y.flatten(2).contiguous())

    def _rate(self, A: Tensor) -> Tensor:
        if self.settings.A_activation == "softplus":
            return F.softplus(A).clamp(min=self.settings.A_floor)
        return torch.where(A >= 0, 1 + A, 1 / (1 - A.clamp(max=0))).clamp(min=self.settings.A_floor)

    def _keys(self, keys: Tensor, norm: Weights) -> Tensor:
        """The norm's gradient is summed over the heads of all ranks, in float32."""
        weight = share_out(widened(norm()[0]), self.tp_group)
        return self._in_pairs(ops.gated_rms_norm(keys, weight, eps=self.settings.norm_eps, backend=self.backend))

    def _in_pairs(self, keys: Tensor) -> Tensor:
        """The operator turns neighbours together, as mamba-ssm does with one rank. With more it pairs i and i + N/2."""
        return keys if self.settings.rank == 1 else keys.unflatten(-1, (2, -1)).mT.flatten(-2)


def _scaled(tokens: Tensor, scales: Tensor) -> Tensor:
    """[L,B,1 or R,H,P] times [H,R,P]."""
    return tokens * scales.transpose(0, 1).to(tokens.dtype).contiguous()
