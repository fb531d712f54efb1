"""What all mixers share: their process groups, their projections, their call and how they are copied."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ssm_megatron.errors import UserError
from ssm_megatron.mixers.cache import CacheBatch, LayerCache
from ssm_megatron.mixers.declared import DeclaredParameters
from ssm_megatron.mixers.padding import checked_mask, zero_padding
from ssm_megatron.mixers.parameters import Fill, ParameterSpec, normal
from ssm_megatron.mixers.settings import LayerConfig, check_parallel_size
from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel.boundaries import Boundaries
from ssm_megatron.parallel.context import ContextParallel, check_sequence_axis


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


class Mixer(DeclaredParameters, ABC):
    """A subclass builds its modules in `build`, describes them in `parameter_specs`, and computes in `mix`.

    Initial values follow from `seed` and `name`. Without a seed, one is drawn from torch's generator, which
    tensor-parallel ranks must then have seeded alike.

    The input is [L,B,hidden], or with `batch_first` [B,L,hidden].
    """

    by_settings: ClassVar[dict[type, type["Mixer"]]] = {}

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
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        projections = projections or Projections()
        self.hidden_size, self.settings, self.cp, self.backend = hidden_size, settings, cp, backend
        self.batch_first = batch_first
        self.cache_key: Hashable = _Identity()  # names this mixer's entries in any cache
        self.tp_group = group = projections.group
        self.tp_rank, self.tp_size = (0, 1) if group is None else (group.rank(), group.size())
        Backend.of(backend)  # refuses an unknown name
        settings.check(hidden_size)
        check_parallel_size([settings], hidden_size, "tensor", self.tp_size)
        check_parallel_size([settings], hidden_size, "context", 1 if cp is None else cp.group.size())

        self.build(projections)
        self._fills = replace(projections, column=nn.Linear, row=nn.Linear)  # the builders need not pickle
        self._declare(self.describe_parameters(projections), seed, name)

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
        self,
        hidden: Tensor,
        cu_seqlens: Boundaries | None = None,
        *,
        cache: CacheBatch | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`hidden` is [L,B,hidden], [B,L,hidden] with `batch_first`, or flat tokens [L,hidden].

        `cu_seqlens` cuts a single row into documents. `mask` is [B,L] in either order, or [L] for flat tokens, and is
        False at padding, which gives zero and affects nothing.

        With `cache`, from `StateCache.batch`, the sequences go on from their slots, and no gradient is kept. They
        lie end to end in a single row, or each fills a row. The batch's lengths do not count padding.
        """
        self._check_shape(hidden)
        is_swapped = self.batch_first and hidden.dim() == 3
        check_sequence_axis(hidden, int(is_swapped), self.cp)
        if is_swapped:
            hidden = hidden.transpose(0, 1)
        if cu_seqlens is not None and hidden.dim() == 3 and len(hidden) == 1 < hidden.shape[1] and not self.batch_first:
            raise ValueError(
                f"cu_seqlens needs a batch of 1, but {list(hidden.shape)} is read as [length, batch, hidden]. "
                "If the input has its batch first, build the mixer with batch_first=True"
            )
        if cache is None:
            output = self.run(hidden, cu_seqlens, self.cp, mask)
        elif cu_seqlens is not None:
            raise ValueError("a cache's batch has its own lengths, so give no cu_seqlens")
        elif mask is None:
            output = self.run_cached(hidden, cache, self.cp)
        else:
            output = self._run_cached_with_padding(hidden, cache, checked_mask(mask, hidden))
        return output.transpose(0, 1).contiguous() if is_swapped else output

    @torch.no_grad()
    def _run_cached_with_padding(self, hidden: Tensor, batch: CacheBatch, mask: Tensor) -> Tensor:
        if self.cp is not None and self.cp.group.size() > 1:
            raise ValueError("under context parallelism a cache takes no mask; lay the sequences end to end")
        counts, lengths = mask.sum(1).tolist(), list(batch.lengths)
        if counts != (lengths if len(mask) > 1 else [batch.tokens]):
            raise ValueError(f"the cache's batch has lengths {lengths}, but the mask leaves rows of {counts}")
        rows, mask = hidden[None] if hidden.dim() == 2 else hidden.transpose(0, 1), mask.to(hidden.device)
        real = self.run_cached(rows[mask], batch, None)
        output = real.new_zeros(rows.shape).index_put_((mask,), real)
        return output.transpose(0, 1).reshape(hidden.shape)

    @torch.no_grad()
    def run_cached(self, hidden: Tensor, batch: CacheBatch, cp: ContextParallel | None) -> Tensor:
        self._check_shape(hidden)
        if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
            raise NotImplementedError("torch.export cannot trace a call with a cache, whose states lie outside it")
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
            size, order = self.hidden_size, "batch, length" if self.batch_first else "length, batch"
            raise ValueError(f"a mixer takes [{order}, {size}] or [tokens, {size}], not {list(hidden.shape)}")

    def run(
        self, hidden: Tensor, cu_seqlens: Boundaries | None, cp: ContextParallel | None, mask: Tensor | None = None
    ) -> Tensor:
        self._check_shape(hidden)
        flat = hidden.dim() == 2
        tokens = hidden[:, None] if flat else hidden
        sequence = {"cu_seqlens": cu_seqlens, "cp": cp, "backend": self.backend}
        if mask is None:
            output = self.mix(tokens, **sequence)
        else:
            mask = checked_mask(mask, hidden)
            output = zero_padding(self.mix(zero_padding(tokens, mask), mask=mask, **sequence), mask)
        return output.squeeze(1) if flat else output

    def _refuse_group(self, action: str) -> NoReturn:
        raise TypeError(
            f"this {type(self).__name__} holds a process group, and cannot be {action}. "
            "Build another and load this one's state_dict"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only the keys of `specs`, since closures among their fills would not pickle."""
        if self.cp is not None or self.tp_group is not None:
            self._refuse_group("pickled")
        return super().__getstate__() | {"specs": list(self.specs)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        described = self.describe_parameters(self._fills)
        self._use_specs({key: described[key] for key in state["specs"]})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It shares the context group."""
        if self.tp_group is not None:  # parallel projections would lose the marks that they put on their parameters
            self._refuse_group("copied")
        memo[id(self.cp)] = self.cp
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        twin._use_specs(twin.specs)  # a parameter's copy has none of its marks
        return twin

    def __copy__(self) -> Self:
        """It shares the parts, and any process group."""
        twin = object.__new__(type(self))
        vars(twin).update(super().__getstate__())
        return twin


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
        if self._forward_hooks:  # FSDP2's frees them as the call returns
            return self.weight.clone(), None if self.bias is None else self.bias.clone()
        return self.weight, self.bias


def float32_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))
