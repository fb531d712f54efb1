"""The Mamba-2 mixer. Parameter names and row order are stock Megatron's."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron import ops
from ssm_megatron.mixers import cached_ops
from ssm_megatron.mixers.base import Mixer, Projections, Weights, float32_parameter, project
from ssm_megatron.mixers.dynamics import widened
from ssm_megatron.mixers.mamba2.settings import Mamba2Config
from ssm_megatron.mixers.parameters import ParameterSpec, Split, constant, log_of_uniform, log_uniform_steps, uniform
from ssm_megatron.ops.backends.splitting import Parts, split
from ssm_megatron.parallel.tensor import join_with_neighbours


class Mamba2(Mixer, settings=Mamba2Config):
    """`Mamba2(hidden_size, Mamba2Config(...), cp=None, backend="auto")`."""

    settings: Mamba2Config

    def build(self, projections: Projections) -> None:
        settings, ranks = self.settings, self.tp_size
        scanned, mlp, heads = settings.sizes(self.hidden_size)
        keys = settings.groups * settings.state_size
        self.convolved = Split({"x": scanned, "B": keys, "C": keys})
        mlp_rows = {"mlp_gate": mlp, "mlp_value": mlp} if mlp else {}
        self.rows = Split(mlp_rows | {"z": scanned} | self.convolved.parts | {"dt": heads})
        self.columns = Split({"mlp": mlp, "ssm": scanned} if mlp else {"": scanned}, dim=1)
        self.ranks_per_group = max(1, ranks // settings.groups)

        self.in_proj = projections.column(self.hidden_size, self.rows.size, settings.projection_bias)
        self.conv1d = Weights(self.convolved.size // ranks, 1, settings.conv_width, bias=settings.conv_bias)
        self.dt_bias = float32_parameter(heads // ranks)
        self.A_log = float32_parameter(heads // ranks)
        self.D = float32_parameter((scanned if settings.D_per_channel else heads) // ranks)
        self.norm = None if settings.norm == "off" else Weights(scanned // ranks)
        self.out_proj = projections.row(self.columns.size, self.hidden_size, settings.has_out_proj_bias)

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        settings = self.settings
        by_channel, by_head = Split.evenly(self.rows.parts["z"]), Split.evenly(self.rows.parts["dt"])
        conv_fill = uniform(settings.conv_width**-0.5)
        return {
            "in_proj.weight": ParameterSpec(self.rows, projections.column_fill),
            "in_proj.bias": ParameterSpec(self.rows, constant(0)),
            "conv1d.weight": ParameterSpec(self.convolved, conv_fill),
            "conv1d.bias": ParameterSpec(self.convolved, conv_fill),
            "dt_bias": ParameterSpec(by_head, log_uniform_steps(*settings.dt_init_range), dynamics=True),
            "A_log": ParameterSpec(by_head, log_of_uniform(*settings.A_init_range), dynamics=True),
            "D": ParameterSpec(by_channel if settings.D_per_channel else by_head, constant(1), dynamics=True),
            "norm.weight": ParameterSpec(by_channel, constant(1)),
            "out_proj.weight": ParameterSpec(self.columns, projections.row_fill),
            "out_proj.bias": ParameterSpec(None, constant(0)),
        }

    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        settings = self.settings
        *mlp_sizes, z_size, x_size, B_size, C_size, heads = self.rows.shares(self.tp_size)
        sizes = [sum(mlp_sizes), z_size, x_size + B_size + C_size, heads]
        (mlp, z, xBC, dt), (_, dz, dxBC, d_dt) = split(project(self.in_proj, hidden), sizes)
        weight, bias = self.conv_parameters()
        if any(multiplier != 1 for multiplier in settings.in_proj_multipliers):
            # Scaling the taps scales the convolution's input, without a pass over x, B and C.
            of_z, *of_xBC, of_dt = settings.in_proj_multipliers
            taps = zip(weight.split([x_size, B_size, C_size]), of_xBC, strict=True)
            weight = torch.cat([part * multiplier for part, multiplier in taps])
            z, dt, dz, d_dt = z * of_z, dt * of_dt, None, None

        # The operators take the batch first. These transposes are views.
        xBC = cached_ops.causal_conv(
            xBC.transpose(0, 1), weight[:, 0], bias, activation="silu", gradient_out={"x": dxBC}, **sequence
        )
        (x, B, C), (dx, dB, dC) = self._with_whole_groups(xBC, x_size, B_size)
        y = cached_ops.ssd(
            x.unflatten(-1, (heads, -1)),
            dt.transpose(0, 1),
            -widened(self.A_log).exp(),
            *(keys.unflatten(-1, (-1, settings.state_size)) for keys in (B, C)),
            D=self.D.view(heads, -1) if settings.D_per_channel else self.D,
            z=z.transpose(0, 1).unflatten(-1, (heads, -1)) if self.norm is None else None,
            dt_bias=self.dt_bias,
            dt_softplus=True,
            dt_limit=settings.dt_limit,
            chunk_size=settings.chunk_size,
            gradient_out={"x": dx, "dt": d_dt, "B": dB, "C": dC, "z": dz},
            **sequence,
        )
        y = y.flatten(2).transpose(0, 1)

        if self.norm is not None:
            groups = settings.norm_groups or settings.groups
            y = ops.gated_rms_norm(
                y,
                self.norm()[0],
                z,
                eps=settings.norm_eps,
                group_size=self.rows.parts["z"] // groups,
                norm_before_gate=settings.norm == "before_gate",
                tp_group=self.tp_group if self.tp_size > groups else None,
                backend=self.backend,
                gradient_out={"z": dz},
            )
        if mlp_sizes:
            y = torch.cat([ops.swiglu(mlp, self.backend), y], dim=-1)
        return project(self.out_proj, y.contiguous())

    def conv_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.conv1d()

    def _with_whole_groups(self, xBC: Tensor, x_size: int, keys: int) -> Parts:
        """x, and all of B and C for this rank's heads, as `split` gives them.

        Ranks that share a group each hold some of its rows. Replicating the rows would spare this exchange,
        but would count their gradient several times in Megatron's clipping norm.
        """
        if self.tp_group is None or self.ranks_per_group == 1:
            return split(xBC, [x_size, keys, keys])
        (x, BC), (dx, _) = split(xBC, [x_size, 2 * keys])
        BC = join_with_neighbours(BC, self.tp_group, self.ranks_per_group, parts=2)
        (B, C), (dB, dC) = split(BC, [keys * self.ranks_per_group] * 2)
        return (x, B, C), (dx, dB, dC)
