"""The delta-rule mixer. Parameter names and row order are those of stock Megatron's GatedDeltaNet."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.mixers import cached_ops
from ssm_megatron.mixers.base import Mixer, Projections, Weights, float32_parameter, project
from ssm_megatron.mixers.dynamics import widened
from ssm_megatron.mixers.gated_delta.settings import GatedDeltaConfig
from ssm_megatron.mixers.parameters import ParameterSpec, Split, constant, log_of_uniform, log_uniform_steps, uniform
from ssm_megatron.ops.backends.splitting import Destination, Parts, split
from ssm_megatron.parallel.tensor import join_with_neighbours, share_out


class GatedDelta(Mixer, settings=GatedDeltaConfig):
    """`GatedDelta(hidden_size, GatedDeltaConfig(...), cp=None, backend="auto")`.

    With G key heads of size K, H value heads of size V, and D decays (H, H K or none), its parameters are:

    - `in_proj.weight`, whose parts are `query` and `key` (G K rows each), `value` (H V), `z` (H V, or `gate_rank`),
      `beta` (H) and `alpha` (D, or `decay_rank`). So a bottleneck's first matrix is a part of it;
    - `conv1d.weight` [2 G K + H V, 1, taps], whose parts are `query`, `key` and `value`;
    - `decay_proj.weight` [D, decay_rank] and `gate_proj.weight` [H V, gate_rank], the bottlenecks' second matrices;
    - `dt_bias` [D] and `A_log` [H], unless the decay is off;
    - `out_norm.weight` [V], which all heads share, and `out_proj.weight` [hidden, H V].
    """

    settings: GatedDeltaConfig

    def build(self, projections: Projections) -> None:
        settings, ranks = self.settings, self.tp_size
        self.convolved, self.rows = Split(settings.convolved_rows()), Split(settings.projected_rows())
        self.ranks_per_key_head = max(1, ranks // settings.key_heads)

        def widening(rank: int | None, rows: int) -> nn.Module | None:
            """Megatron's linears would gather the sequence again under sequence parallelism, so this is plain."""
            return None if rank is None else nn.Linear(rank, rows // ranks, bias=False)

        self.in_proj = projections.column(self.hidden_size, self.rows.size, settings.projection_bias)
        self.conv1d = Weights(self.convolved.size // ranks, 1, settings.conv_width, bias=settings.conv_bias)
        self.decay_proj = widening(settings.decay_rank, settings.decays)
        self.gate_proj = widening(settings.gate_rank, settings.values)
        if settings.decays:
            self.dt_bias = float32_parameter(settings.decays // ranks)
            self.A_log = float32_parameter(settings.heads // ranks)
        self.out_norm = self.build_norm()
        self.out_proj = projections.row(settings.values, self.hidden_size, settings.projection_bias)

    def build_norm(self) -> Weights:
        return Weights(self.settings.value_head_dim)

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        settings = self.settings
        by_head, by_decay = Split.evenly(settings.heads), Split.evenly(settings.decays)
        conv_fill = uniform(settings.conv_width**-0.5)
        return {
            "in_proj.weight": ParameterSpec(self.rows, projections.column_fill),
            "in_proj.bias": ParameterSpec(self.rows, constant(0)),
            "conv1d.weight": ParameterSpec(self.convolved, conv_fill),
            "conv1d.bias": ParameterSpec(self.convolved, conv_fill),
            "decay_proj.weight": ParameterSpec(by_decay, projections.column_fill),
            "gate_proj.weight": ParameterSpec(Split.evenly(settings.values), projections.column_fill),
            "dt_bias": ParameterSpec(by_decay, log_uniform_steps(*settings.dt_init_range), dynamics=True),
            "A_log": ParameterSpec(by_head, log_of_uniform(*settings.A_init_range), dynamics=True),
            "out_norm.weight": ParameterSpec(None, constant(1)),
            "out_proj.weight": ParameterSpec(Split.evenly(settings.values, dim=1), projections.row_fill),
            "out_proj.bias": ParameterSpec(None, constant(0)),
        }

    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        settings = self.settings
        keys, _, values, *unconvolved = self.rows.shares(self.tp_size)
        sizes = [2 * keys + values, *unconvolved]
        (qkv, z, beta, *alpha), (dqkv, dz, *_) = split(project(self.in_proj, hidden), sizes)

        # The operators take the batch first. These transposes are views.
        qkv = self.convolve(qkv.transpose(0, 1), activation="silu", gradient_out={"x": dqkv}, **sequence)
        (q, k, v), (dq, dk, dv) = self._with_whole_key_heads(qkv, keys, values)
        beta = widened(beta).sigmoid().transpose(0, 1)
        y = cached_ops.delta_rule(
            q.unflatten(-1, (-1, settings.key_head_dim)),
            k.unflatten(-1, (-1, settings.key_head_dim)),
            v.unflatten(-1, (-1, settings.value_head_dim)),
            2 * beta if settings.negative_eigenvalues else beta,
            self._log_decay(*alpha).transpose(0, 1) if alpha else None,
            normalize_qk=settings.normalize_qk,
            chunk_size=settings.chunk_size,
            gradient_out={"q": dq, "k": dk, "v": dv},
            **sequence,
        )
        y = self.gated_norm(y.flatten(2).transpose(0, 1), self._through(self.gate_proj, z), dz)
        return project(self.out_proj, y.contiguous())

    def convolve(self, qkv: Tensor, **options: Any) -> Tensor:
        weight, bias = self.conv1d()
        return cached_ops.causal_conv(qkv, weight[:, 0], bias, **options)

    def gated_norm(self, y: Tensor, z: Tensor, dz: Destination | None) -> Tensor:
        """Of [L,B,values]."""
        settings = self.settings
        options: dict[str, Any] = {"eps": settings.norm_eps, "group_size": settings.value_head_dim}
        gain = self.norm_parameters()[0].repeat(settings.heads // self.tp_size)
        if settings.gate == "sigmoid":  # Ascend documents no sigmoid in bfloat16
            return ops.gated_rms_norm(y, gain, backend=self.backend, **options) * widened(z).sigmoid().to(y.dtype)
        options["gradient_out"] = {"z": dz if self.gate_proj is None else None}
        return ops.gated_rms_norm(y, gain, z, norm_before_gate=True, backend=self.backend, **options)

    def norm_parameters(self) -> list[Tensor]:
        """The gain, and any bias. Their gradients are summed over the heads of all ranks, in float32."""
        return [share_out(widened(values), self.tp_group) for values in self.out_norm() if values is not None]

    def _log_decay(self, alpha: Tensor) -> Tensor:
        steps = F.softplus(widened(self._through(self.decay_proj, alpha)) + self.dt_bias)
        rates = -widened(self.A_log).exp()
        return (
            steps * rates if self.settings.decay == "head" else steps.unflatten(-1, (len(rates), -1)) * rates[:, None]
        )

    def _through(self, widening: nn.Module | None, rows: Tensor) -> Tensor:
        """Each rank has projected some of a bottleneck's rows, and its heads need them all."""
        if widening is None:
            return rows
        return project(widening, join_with_neighbours(rows, self.tp_group, self.tp_size))

    def _with_whole_key_heads(self, qkv: Tensor, keys: int, values: int) -> Parts:
        """All of q and k for this rank's value heads, and v, as `split` gives them.

        Ranks that share a key head each hold some of its rows, so that no weight is replicated.
        """
        if self.ranks_per_key_head == 1:
            return split(qkv, [keys, keys, values])
        (qk, v), (_, dv) = split(qkv, [2 * keys, values])
        qk = join_with_neighbours(qk, self.tp_group, self.ranks_per_key_head, parts=2)
        (q, k), (dq, dk) = split(qk, [keys * self.ranks_per_key_head] * 2)
        return (q, k, v), (dq, dk, dv)
