"""What all mixers share: their process groups, their projections and their parameter table."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ssm_megatron.errors import UserError
from ssm_megatron.mixers.cache import CacheBatch, LayerCache
from ssm_megatron.mixers.parameters import Fill, ParameterSpec, draw, normal
from ssm_megatron.mixers.settings import LayerConfig, check_parallel_size
from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel


@dataclass(frozen=True)
class Projections:
    """Builds a mixer's linear layers from (whole input size, whole output size, bias).

    Under tensor parallelism `column` splits its outputs over `group`, and `row` its inputs. The layers take
    [L,B,features] and return the result, or Megatron's pair (result, bias still to add or None).
    """

    column: Callable[[int, int, bool], nn.Module] = nn.Linear
    row: Callable[[int, int, bool], nn.Module] = nn.Linear
    group: ProcessGroup | None = None
    column_fill: Fill = normal(0.02)  # noqa: RUF009
    row_fill: Fill = normal(0.02)  # noqa: RUF009


class _Identity:
    """Equal only to itself, like `object()`, which torch.compile cannot look up in a dict."""


class Mixer(nn.Module, ABC):
    """A subclass builds its modules in `build`, describes them in `parameter_specs`, and computes in `mix`.

    Initial values follow from `seed` and `name`. Without a seed, one is drawn from torch's generator, which
    tensor-parallel ranks must then have seeded alike.
    """

    by_settings: ClassVar[dict[type, type["Mixer"]]] = {}
    keeps_dynamics_wide: ClassVar[bool] = True  # in float32, when the module is cast to 16 bits

    def __init_subclass__(cls, settings: type | None = None) -> None:
        """`class New(Mixer, settings=NewConfig)` makes New the layer that a model builds for those settings."""
        super().__init_subclass__()
        if settings is not None:
            Mixer.by_settings[settings] = cls

    def __init__(
        self,
        hidden_size: int,
        settings: LayerConfig,
        *,
        cp: ContextParallel | None = None,
        backend: str | Backend = "auto",
        projections: Projections | None = None,
        seed: int | None = None,
        name: str = "mixer",
    ) -> None:
        super().__init__()
        projections = projections or Projections()
        self.hidden_size, self.settings, self.cp, self.backend = hidden_size, settings, cp, backend
        self.cache_key: Hashable = _Identity()  # names this mixer's entries in any cache
        self.tp_group = group = projections.group
        self.tp_rank, self.tp_size = (0, 1) if group is None else (group.rank(), group.size())
        Backend.of(backend)  # refuses an unknown name
        settings.check(hidden_size)
        check_parallel_size([settings], hidden_size, "tensor", self.tp_size)
        check_parallel_size([settings], hidden_size, "context", 1 if cp is None else cp.group.size())

        self.build(projections)
        present = dict(self.named_parameters())
        self.specs = {key: spec for key, spec in self.describe_parameters(projections).items() if key in present}
        if missing := present.keys() - self.specs.keys():
            raise ValueError(f"parameter_specs has no entry for {', '.join(sorted(missing))}")
        self.mark_parameters()
        self.initialize(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed, name)

    @abstractmethod
    def build(self, projections: Projections) -> None:
        """Creates this rank's share of the modules and parameters, with any values."""

    @abstractmethod
    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        """By parameter name. Entries for parameters that these settings leave out are ignored."""

    @abstractmethod
    def mix(self, hidden: Tensor, **sequence: Any) -> Tensor:
        """[L,B,hidden] to the same. `sequence` holds the arguments that all sequence operators share."""

    def describe_parameters(self, projections: Projections) -> dict[str, ParameterSpec]:
        """An adapter whose projections bring parameters of their own adds those here."""
        return self.parameter_specs(projections)

    def forward(
        self, hidden: Tensor, cu_seqlens: Boundaries | None = None, *, cache: CacheBatch | None = None
    ) -> Tensor:
        """`hidden` is [L,B,hidden], or flat tokens [L,hidden]. `cu_seqlens` cuts a single row into documents.

        With `cache`, from `StateCache.batch`, the sequences go on from their slots, and no gradient is kept. They
        lie end to end in a single row, or each fills a row.
        """
        if cache is None:
            return self.run(hidden, cu_seqlens, self.cp)
        if cu_seqlens is not None:
            raise ValueError("a cache's batch has its own lengths, so give no cu_seqlens")
        return self.run_cached(hidden, cache, self.cp)

    @torch.no_grad()
    def run_cached(self, hidden: Tensor, batch: CacheBatch, cp: ContextParallel | None) -> Tensor:
        self._check_shape(hidden)
        rows, cp = hidden.shape[1] if hidden.dim() == 3 else 1, cp if cp is not None and cp.group.size() > 1 else None
        tokens = len(hidden) * (1 if cp is None else cp.group.size())
        if batch.tokens != rows * tokens or (rows > 1 and (cp is not None or batch.common_length != tokens)):
            raise ValueError(
                f"the cache's batch has lengths {list(batch.lengths)}, but there are {rows} rows of {tokens}"
            )
        if not tokens:
            return hidden
        packed = hidden.reshape(len(hidden), rows, -1).transpose(0, 1).reshape(-1, 1, self.hidden_size)
        try:
            output = self.mix(packed, cache=LayerCache.of(batch, self.cache_key), cp=cp, backend=self.backend)
        except TypeError as error:
            if "keyword argument 'cache'" not in str(error):
                raise
            raise UserError(
                f"{type(self).__name__} can only train: {error}. To decode, it must call cached_ops"
            ) from error
        return output.view(rows, len(hidden), -1).transpose(0, 1).reshape(hidden.shape)

    def _check_shape(self, hidden: Tensor) -> None:
        if hidden.dim() not in (2, 3) or hidden.shape[-1] != self.hidden_size:
            size = self.hidden_size
            raise ValueError(f"a mixer takes [length, batch, {size}] or [tokens, {size}], not {list(hidden.shape)}")

    def run(self, hidden: Tensor, cu_seqlens: Boundaries | None, cp: ContextParallel | None) -> Tensor:
        self._check_shape(hidden)
        flat = hidden.dim() == 2
        output = self.mix(hidden[:, None] if flat else hidden, cu_seqlens=cu_seqlens, cp=cp, backend=self.backend)
        return output.squeeze(1) if flat else output

    def mark_parameters(self) -> None:
        """Sets the attributes that optimizers read."""
        for key, spec in self.specs.items():
            attributes = vars(self.get_parameter(key))
            if spec.split is not None:
                attributes.update(tensor_model_parallel=True, partition_dim=spec.split.dim, partition_stride=1)
            if spec.dynamics:
                attributes["_no_weight_decay"] = True

    @torch.no_grad()
    def initialize(self, seed: int, name: str) -> None:
        for key, spec in self.specs.items():
            parameter = self.get_parameter(key)
            if parameter.is_meta or spec.fill is None:
                continue
            shape = list(parameter.shape)
            if spec.split is not None:
                shape[spec.split.dim] = spec.split.size
            whole = draw(spec.fill, shape, seed, f"{name}.{key}")
            parameter.copy_(whole if spec.split is None else spec.split.take(whole, self.tp_rank, self.tp_size))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half()` and `bfloat16()`, which Megatron calls on a whole model, leave the dynamics in float32."""
        dynamics = [self.get_parameter(key) for key, spec in self.specs.items() if spec.dynamics]
        kept = {id(tensor) for parameter in dynamics for tensor in (parameter, parameter.grad)}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device) if id(tensor) in kept and converted.itemsize < 4 else converted

        super()._apply(convert if self.keeps_dynamics_wide else fn, recurse)
        self.mark_parameters()  # a move between some kinds of device makes new parameters
        return self


def mixer_for(settings: type) -> type[Mixer]:
    """A mixer that is declared with these settings needs no entry point to be used from Python."""
    if settings not in Mixer.by_settings:
        raise TypeError(f"no mixer is declared with settings={settings.__name__}")
    return Mixer.by_settings[settings]


def project(layer: nn.Module, inputs: Tensor) -> Tensor:
    """Calls a projection as a module, so that hooks and adapters on it take effect."""
    result = layer(inputs)
    output, bias = result if isinstance(result, tuple) else (result, None)
    return output if bias is None else output + bias


class Weights(nn.Module):
    """Holds the `weight` and `bias` of an operator under the names that checkpoints use."""

    def __init__(self, *shape: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[0])) if bias else None

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """Read them through a call: sharded data parallelism gathers a module's parameters in its hooks."""
        return self.weight, self.bias


def float32_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))
