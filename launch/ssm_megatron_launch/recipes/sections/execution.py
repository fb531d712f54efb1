"""The keys under `parallel`, `kernels` and `speed`, which change how a run is computed and not its results."""

import math
from typing import Annotated, Self

from pydantic import (
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ssm_megatron.apex import ApexOptions
from ssm_megatron.ops.backends import Backend, BackendName, NpuOptions
from ssm_megatron.parallel.layouts import LayoutName
from ssm_megatron.settings.keys import Section
from ssm_megatron_launch.recipes.sections.numbers import Finite


class Parallel(Section):
    tensor: PositiveInt = 1
    """TP ranks. Must divide each layer's heads or channels. It must divide Mamba-2's groups and attention's
    `kv_heads`, or be a multiple of them. An error lists the legal sizes."""
    context: PositiveInt = 1
    """CP ranks. The sequence length must be a multiple of twice this, or under `contiguous` of this."""
    pipeline: PositiveInt = 1
    """Pipeline ranks, at most one for each layer. The layers are [cut by cost](scale.md#pipelines), so the number need
    not divide them."""
    virtual_pipeline: PositiveInt = 1
    """Stages on each pipeline rank, which then idles less. Above 1, a replica needs at least `pipeline` micro-batches
    in a step."""
    stage_layers: tuple[PositiveInt, ...] | None = None
    """How many layers each of the `pipeline` x `virtual_pipeline` stages has, in the model's order; by default
    balanced by cost."""
    data: PositiveInt = 1
    """Replicas. Must divide the micro-batches of a step. Under torchrun the number of ranks sets it, and a different
    value on the command line is an error."""
    expert: PositiveInt = 1
    """EP ranks, among which each layer's [experts are dealt out](scale.md#experts). It adds no ranks, and must divide
    the experts and tensor x context x data."""
    sequence: bool = False
    """Sequence parallelism. TP must then divide a context rank's tokens."""
    context_layout: LayoutName = "zigzag"
    """Which tokens each context rank holds; see [context parallelism](long-context.md#choose-a-context-layout)."""
    timeout_seconds: Annotated[PositiveFloat, Finite] = 600.0
    """The longest wait for another rank before the job ends; see [clusters](clusters.md#when-a-node-fails)."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.context * self.pipeline * self.data

    @property
    def stages(self) -> int:
        return self.pipeline * self.virtual_pipeline

    @property
    def expert_tensor(self) -> int:
        """The ranks that split one expert. That is TP, unless `expert` needs some of TP's ranks."""
        return math.gcd(self.tensor, self.ranks // self.pipeline // self.expert)

    @property
    def expert_data(self) -> int:
        """The copies of each expert."""
        return self.ranks // (self.pipeline * self.expert * self.expert_tensor)


class Kernels(Section):
    backend: BackendName = "auto"
    """Which kernels run the operators; see [backends](devices.md#backends)."""
    deterministic: bool = False
    """Bit-identical runs on GPUs, at [some cost in speed](devices.md#backends)."""
    tuning: bool | str | None = None
    """Let each GPU [choose its Triton kernels](devices.md#tuning): true, false, or the path of choices to pin. By
    default `SSM_MEGATRON_TUNING` decides, and otherwise it is true."""
    transformer_engine: bool | None = None
    """Use Transformer Engine's linears and, in 16 bits and Megatron's own context layout, its attention; by default
    where it is present."""
    self_test: bool | None = None
    """Before training, check every operator and collective on each rank's device, as [`doctor`](devices.md)
    does; by default on an NPU."""
    npu: NpuOptions = NpuOptions()
    """The [Ascend switches](devices.md#ascend-npus)."""
    apex: ApexOptions = ApexOptions()
    """Which parts of [apex](devices.md#transformer-engine-and-apex) to use. By default each is used where it is
    present; true makes its absence an error."""

    @property
    def selection(self) -> Backend:
        """The backend with its switches, as layers take it. With none of them changed, the process's hold."""
        return Backend(self.backend, None if self.npu == NpuOptions() else self.npu)

    @model_validator(mode="after")
    def _check_switches(self) -> Self:
        if self.backend in ("torch", "reference") and self.npu != NpuOptions():
            raise ValueError(f"the npu switches are set, but the {self.backend} backend does not read them")
        if self.backend not in ("auto", "triton") and self.tuning not in (None, False, "off"):
            raise ValueError(f"tuning is set, but the {self.backend} backend has nothing to tune")
        return self


class Speed(Section):
    overlap_gather: bool | None = None
    """Gather the updated weights from the data- and context-parallel ranks during the next forward pass."""
    overlap_tensor: bool | None = None
    """Overlap the projections' products with their TP exchanges. Needs Transformer Engine, `parallel.sequence` and
    bf16."""
    fused_loss: bool | None = None
    """Compile the cross entropy with `torch.compile`, on a GPU."""
    fused_activation: bool | None = None
    """Compile `swiglu` and `relu2` with `torch.compile`, on a GPU."""
    grouped_gemm: bool | None = None
    """Multiply all of a layer's experts in one call. Needs Transformer Engine."""
