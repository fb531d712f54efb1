"""The `Mamba` and `Mamba2` modules, whose tensors are [B,L,hidden].

They call the operators and not our mixers, because subclasses and initialisers reach for the originals' attributes and
submodules, such as `dt_proj.bias` and an `nn.Conv1d`. They also draw their initial values in the originals' order.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.dropins.conv import causal_conv1d_varlen_states, convolve_documents
from ssm_megatron.dropins.documents import Documents
from ssm_megatron.dropins.inference import InferenceParams, states_of
from ssm_megatron.dropins.norm import Device, RMSNorm
from ssm_megatron.dropins.ssd import mamba_chunk_scan_combined
from ssm_megatron.mixers.parameters import log_uniform_steps
from ssm_megatron.ops.arguments import Shapes


class _Recurrent(nn.Module):
    """Its states are the convolution's last W inputs [B,C,W], and the scan's."""

    conv1d: nn.Conv1d
    d_model: int
    activation: str

    def _mix(self, hidden: Tensor, conv_state: Any, ssm_state: Any, continues: bool) -> Tensor:
        """Leaves the states, if there are any, as they are after `hidden`. It starts from them if it `continues`."""
        raise NotImplementedError

    def _scan_state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Goes on from the states by any number of tokens, and advances them in place."""
        self._check(hidden_states)
        return self._mix(hidden_states, conv_state, ssm_state, True), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        taps = self.conv1d.weight
        conv_state = taps.new_zeros(batch_size, taps.shape[2], len(taps), dtype=dtype).mT
        return conv_state, taps.new_zeros(batch_size, *self._scan_state_shape(), dtype=dtype)

    def _get_states_from_cache(
        self, inference_params: InferenceParams | None, batch_size: int, initialize_states: bool = False
    ) -> tuple[Any, ...]:
        if inference_params is None:
            return None, None
        states = states_of(self, inference_params, batch_size)
        return tuple(state.zero_() for state in states) if initialize_states else states

    def _check(self, hidden: Tensor) -> Shapes:
        shapes = Shapes(type(self).__name__)
        shapes.sizes["d_model"] = self.d_model
        shapes.check("the input", hidden, "B L d_model")
        return shapes


def convolve(conv: nn.Conv1d, x: Tensor, activation: str | None, state: Tensor | None, continues: bool) -> Tensor:
    """x [B,L,C]. `state` [B,C,W] is left with the last inputs."""
    if state is not None and _is_decode_step(x, continues):
        return ops.conv_update(state.mT, x, conv.weight[:, 0], conv.bias, activation=activation)
    entering = None
    if state is not None:
        earlier = state.mT if continues else torch.zeros_like(state.mT)
        stream = torch.cat([earlier, x[:, -state.shape[2] :].detach()], 1)
        entering = stream[:, 1 : state.shape[2]].to(x.dtype) if continues else None
        state.copy_(stream[:, -state.shape[2] :].mT)
    return ops.causal_conv(x, conv.weight[:, 0], conv.bias, activation=activation, state=entering)[0]


def _is_decode_step(x: Tensor, continues: bool) -> bool:
    """The decode kernels have no backward."""
    return continues and x.shape[1] == 1 and not torch.is_grad_enabled()


def depthwise(channels: int, taps: int, bias: bool, **placed: Any) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, taps, padding=taps - 1, groups=channels, bias=bias, **placed)


def _step_bias(size: int, low: float, high: float, floor: float) -> Tensor:
    if not 0 < low <= high:
        raise ValueError(f"dt_min={low} must be positive, and at most dt_max={high}")
    log_uniform_steps(low, high)(bias := torch.empty(size, dtype=torch.float32, device="cpu"), torch.default_generator)
    return bias.clamp(min=math.log(math.expm1(floor))) if floor > 0 else bias


def _undecayed(values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values)
    vars(parameter)["_no_weight_decay"] = True
    return parameter


def _rates(A_log: Tensor) -> Tensor:
    return -A_log.to(torch.promote_types(A_log.dtype, torch.float32)).exp()


class Mamba(_Recurrent):
    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(f"Mamba: dt_init must be 'random' or 'constant', not {dt_init!r}")
        placed: dict[str, Any] = {"device": device, "dtype": dtype}
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = inner = int(expand * d_model)
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.use_fast_path, self.layer_idx = use_fast_path, layer_idx

        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **placed)
        self.conv1d = depthwise(inner, d_conv, conv_bias, **placed)
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj = nn.Linear(inner, self.dt_rank + 2 * d_state, False, **placed)
        self.dt_proj = nn.Linear(self.dt_rank, inner, **placed)
        bound, weight = dt_scale / math.sqrt(self.dt_rank), self.dt_proj.weight.detach()
        weight.uniform_(-bound, bound) if dt_init == "random" else weight.fill_(bound)
        self.dt_proj.bias.detach().copy_(_step_bias(inner, dt_min, dt_max, dt_init_floor))
        vars(self.dt_proj.bias)["_no_reinit"] = True
        self.A_log = _undecayed(torch.arange(1, d_state + 1, device=device).float().log().repeat(inner, 1))
        self.D = _undecayed(torch.ones(inner, device=device))
        self.out_proj = nn.Linear(inner, d_model, bias, **placed)

    def forward(self, hidden_states: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        conv_state, ssm_state = self._get_states_from_cache(inference_params, self._check(hidden_states)["B"])
        if inference_params is not None and inference_params.seqlen_offset > 0:
            return self.step(hidden_states, conv_state, ssm_state)[0]
        return self._mix(hidden_states, conv_state, ssm_state, False)

    def _scan_state_shape(self) -> tuple[int, ...]:
        return self.d_inner, self.d_state

    def _mix(self, hidden: Tensor, conv_state: Any, ssm_state: Any, continues: bool) -> Tensor:
        x, z = self.in_proj(hidden).chunk(2, -1)
        x = convolve(self.conv1d, x, self.activation, conv_state, continues)
        dt, B, C = self.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1)
        dt = F.linear(dt, self.dt_proj.weight)  # the scan adds the bias, in float32
        A, D, bias = _rates(self.A_log), self.D, self.dt_proj.bias
        if _is_decode_step(x, continues):  # the axis of the one token serves as that of one head
            options: dict[str, Any] = {"D": D[None], "z": z, "dt_bias": bias[None], "dt_softplus": True}
            return self.out_proj(ops.scan_update(ssm_state[:, None], x, dt, A[None], B, C, **options))
        states: dict[str, Any] = {
            "state": ssm_state.clone() if continues else None,
            "return_state": ssm_state is not None,
        }
        y, leaving = ops.selective_scan(x, dt, A, B, C, D=D, z=z, dt_bias=bias, dt_softplus=True, **states)
        if leaving is not None:
            ssm_state.copy_(leaving.detach())
        return self.out_proj(y)


class Mamba2(_Recurrent):
    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int | None = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if process_group is not None:
            raise NotImplementedError("Mamba2: for a process_group, use ssm_megatron.mixers.Mamba2 with Projections")
        inner = int(expand * d_model)
        scanned = inner if d_ssm is None else d_ssm
        if not 0 < scanned <= inner or scanned % (headdim * ngroups):
            raise ValueError(
                f"Mamba2: d_ssm={scanned} must be at most expand * d_model = {inner}, and a multiple of "
                f"headdim * ngroups = {headdim * ngroups}"
            )
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"Mamba2: A_init_range must be positive and in order, not {A_init_range}")
        placed: dict[str, Any] = {"device": device, "dtype": dtype}
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.d_ssm, self.headdim, self.ngroups = inner, scanned, headdim, ngroups
        self.nheads = heads = scanned // headdim
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.conv_init, self.dt_limit, self.chunk_size = conv_init, dt_limit, chunk_size
        self.use_mem_eff_path, self.layer_idx = use_mem_eff_path, layer_idx
        self.process_group, self.sequence_parallel, self.world_size, self.local_rank = None, sequence_parallel, 1, 0

        self.in_proj = nn.Linear(d_model, 2 * inner + 2 * ngroups * d_state + heads, bias, **placed)
        self.conv1d = depthwise(scanned + 2 * ngroups * d_state, d_conv, conv_bias, **placed)
        if conv_init is not None:
            self.conv1d.weight.detach().uniform_(-conv_init, conv_init)
        self.activation, self.act = "silu", nn.SiLU()
        self.dt_bias = _undecayed(_step_bias(heads, dt_min, dt_max, dt_init_floor).to(self.conv1d.weight))
        rates = torch.empty(heads, device=device, dtype=torch.float32).uniform_(*A_init_range)
        self.A_log = _undecayed(rates.log().to(dtype=dtype))
        self.D = _undecayed(torch.ones(scanned if D_has_hdim else heads, device=device))
        if rmsnorm:
            self.norm = RMSNorm(scanned, group_size=scanned // ngroups, norm_before_gate=norm_before_gate, **placed)
        self.out_proj = nn.Linear(inner, d_model, bias, **placed)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        """With `seqlen`, u is [B*L,hidden]. `seq_idx` separates documents, and `cu_seqlens` gives each a state."""
        hidden = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        shapes = self._check(hidden)
        sequences = len(hidden) if cu_seqlens is None else len(cu_seqlens) - 1
        conv_state, ssm_state = self._get_states_from_cache(inference_params, sequences)
        if inference_params is not None and inference_params.seqlen_offset > 0:
            if shapes["L"] > 1 and (seq_idx is not None or cu_seqlens is not None):
                raise shapes.error("packed documents can only start sequences, but seqlen_offset is above zero")
            return self.step(hidden, conv_state, ssm_state)[0].reshape(u.shape)
        return self._mix(hidden, conv_state, ssm_state, False, seq_idx, cu_seqlens).reshape(u.shape)

    def _scan_state_shape(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state

    def _mix(
        self,
        hidden: Tensor,
        conv_state: Any,
        ssm_state: Any,
        continues: bool,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        scanned, keys, heads = self.d_ssm, self.ngroups * self.d_state, self.nheads
        sizes = [2 * (self.d_inner - scanned), scanned, scanned + 2 * keys, heads]
        mlp, z, xBC, dt = self.in_proj(hidden).split(sizes, -1)
        if seq_idx is None and cu_seqlens is None:
            xBC = convolve(self.conv1d, xBC, self.activation, conv_state, continues)
        else:
            xBC = self._convolve_packed(self._check(hidden), xBC, conv_state, seq_idx, cu_seqlens)
        x, B, C = xBC.split([scanned, keys, keys], -1)
        x, gate = x.unflatten(2, (heads, -1)), None if self.rmsnorm else z.unflatten(2, (heads, -1))
        B, C, A = B.unflatten(2, (self.ngroups, -1)), C.unflatten(2, (self.ngroups, -1)), _rates(self.A_log)
        options: dict[str, Any] = {"dt_bias": self.dt_bias, "dt_softplus": True, "dt_limit": self.dt_limit}
        options["D"] = self.D.view(heads, -1) if self.D_has_hdim else self.D

        if _is_decode_step(x, continues):
            gate = None if gate is None else gate[:, 0]
            y: Any = ops.scan_update(ssm_state, x[:, 0], dt[:, 0], A, B[:, 0], C[:, 0], z=gate, **options)[:, None]
        else:
            if ssm_state is not None:
                options["return_final_states" if cu_seqlens is None else "return_varlen_states"] = True
                options |= {"initial_states": ssm_state.clone() if continues else None, "state_dtype": torch.float32}
            options |= {"z": gate, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
            y = mamba_chunk_scan_combined(x, dt, A, B, C, self.chunk_size, **options)
            if ssm_state is not None:
                y, leaving = y
                ssm_state.copy_(leaving.detach())
        y = self.norm(y.flatten(2), z) if self.rmsnorm else y.flatten(2)
        return self.out_proj(torch.cat([ops.swiglu(mlp), y], -1) if sizes[0] else y)

    def _convolve_packed(
        self, shapes: Shapes, x: Tensor, state: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None
    ) -> Tensor:
        documents = Documents(shapes, seq_idx)
        if cu_seqlens is not None:
            documents.find(shapes, cu_seqlens)  # refuses boundaries that are not those of seq_idx
        if state is not None:
            edges = torch.tensor(documents.edges) if cu_seqlens is None else cu_seqlens
            tails = causal_conv1d_varlen_states(x.flatten(0, 1), edges, state.shape[2])
            state.copy_(documents.final_states(tails) if cu_seqlens is None else tails)
        return convolve_documents(documents, x, self.conv1d.weight[:, 0], self.conv1d.bias, self.activation)[0]
