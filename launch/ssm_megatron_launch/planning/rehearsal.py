"""One micro-batch through the real model, on the meta device and in torch's fake process group.

The model has one layer of each kind. Any depth and any pipeline stage is a sequence of the parts measured here.
"""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from ssm_megatron import platforms
from ssm_megatron.apex import ApexOptions
from ssm_megatron.ops.backends import BackendError
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.model import count_parameters, model_of, transformer_config
from ssm_megatron_launch.job.switches import planned_switches
from ssm_megatron_launch.planning.meter import Meter, Usage
from ssm_megatron_launch.recipes import Recipe

_META = torch.device("meta")


class Weights(NamedTuple):
    """The parameters that one rank holds of a part."""

    elements: int = 0
    bytes: int = 0
    narrow: int = 0  # how many are in 16 bits, and so have a float32 copy in the optimizer
    summed: int = 0  # how many have their gradients summed over the tensor-parallel ranks, once in a step

    @classmethod
    def of(cls, parameter: nn.Parameter) -> "Weights":
        count, is_summed = parameter.numel(), getattr(parameter, "sequence_parallel", False)
        return cls(count, parameter.nbytes, count if parameter.itemsize < 4 else 0, count if is_summed else 0)

    @classmethod
    def total(cls, parts: Iterable["Weights"]) -> "Weights":
        return cls(*map(sum, zip(*parts, strict=True)))


class Part(NamedTuple):
    weights: Weights
    forward: Usage
    backward: Usage


class Depth(NamedTuple):
    """One depth of multi-token prediction."""

    entrance: Part  # the embeddings, two norms and the projection that joins them
    layers: list[Part]
    head: Part  # its last norm, the model's output layer, and the loss


class Rehearsal(NamedTuple):
    embedding: Part
    layers: list[Part]  # one for each of the recipe's
    head: Part  # the last norm, an output layer of its own, and the loss
    depths: list[Depth]
    hidden_bytes: int  # of what one layer hands to the next
    buffer_bytes: int


def rehearsed_backend(recipe: Recipe) -> str:
    """A device's own backend needs that device, and the reference takes a step for each token. torch's is nearest."""
    return recipe.kernels.backend if recipe.kernels.backend in ("auto", platforms.META.preferred_backend) else "torch"


def rehearse(recipe: Recipe, context_rank: int) -> Rehearsal:
    """Megatron must be adapted to the meta device, and this process be in no job."""
    apex = ApexOptions(adam=False, norms=False, gradient_accumulation=False)
    one_stage = recipe.replaced(
        model={"tie_embeddings": False},
        parallel={"pipeline": 1, "data": 1},
        kernels={"backend": rehearsed_backend(recipe), "transformer_engine": False, "apex": apex},
        training={"recompute": False},
    )
    return _rehearse(one_stage, planned_switches(recipe), context_rank)


def whole_parameters(recipe: Recipe) -> int:
    with _fake_job(1, 1, 0):
        return count_parameters(recipe)


@functools.lru_cache(maxsize=256)
def _rehearse(recipe: Recipe, switches: tuple[str, ...], context_rank: int) -> Rehearsal:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(recipe.kernels.deterministic)  # those kernels may allocate otherwise
    try:
        with _fake_job(recipe.parallel.tensor, recipe.parallel.context, context_rank):
            return _measure(recipe, switches)
    except BackendError as error:
        raise UserError(f"kernels.backend: {error}") from None
    finally:
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def _fake_job(tensor: int, context: int, context_rank: int) -> Iterator[None]:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    hook = sys.excepthook
    dist.init_process_group("fake", store=dist.HashStore(), rank=context_rank * tensor, world_size=tensor * context)
    sys.excepthook = hook  # each job would add its rank to every line of a traceback
    try:
        parallel_state.initialize_model_parallel(
            tensor, context_parallel_size=context, create_gloo_process_groups=False
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def _measure(recipe: Recipe, switches: tuple[str, ...]) -> Rehearsal:
    layers = recipe.model.layer_settings()
    kinds = [layer for index, layer in enumerate(layers) if layer not in layers[:index]]
    config = transformer_config(recipe, switches)
    config = dataclasses.replace(config, num_layers=len(kinds), perform_initialization=False)
    with _META:
        model = model_of(recipe, config, kinds, switches)
    if recipe.training.precision != "fp32":
        Float16Module(config, model)  # casts it
    stack, depths = [*model.decoder.layers, model.decoder.final_norm], getattr(model, "prediction", ())
    owners = [[model.embedding], *([module] for module in stack)]
    owners[-1].append(model.output_layer)
    for depth in depths:
        owners += [[depth.embedding_norm, depth.hidden_norm, depth.join], [depth.final_norm]]
    head, last = len(stack), len(owners) - 1
    weights = [Weights.total(map(Weights.of, nn.ModuleList(modules).parameters())) for modules in owners]

    meter, hidden_bytes, heads = Meter((0, "forward")), [], itertools.count(head, 2)

    def enter(index: int, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        hidden: Tensor = arguments[0] if arguments else options["hidden_states"]
        hidden_bytes.append(hidden.nbytes)
        meter.part = (index, "forward")
        hidden.register_hook(lambda gradient: setattr(meter, "part", (index - 1, "backward")))

    def score(loss_of: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """A head ends with its loss, and its backward pass begins there."""
        index, losses = next(heads), loss_of(*arguments)
        meter.part = (min(index + 1, last), "forward")
        losses.register_hook(lambda gradient: setattr(meter, "part", (index, "backward")))
        return losses

    for index in [*range(1, head), *range(head, last + 1, 2)]:  # a depth's entrance begins where a head ends
        owners[index][0].register_forward_pre_hook(functools.partial(enter, index), with_kwargs=True)
    model.losses = functools.partial(score, model.losses)
    for parameter in model.parameters():  # as in training, where each gradient is added to a buffer and dropped
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    tokens, packing = _micro_batch(recipe)
    further = {"further_labels": tokens.expand(len(depths), -1, -1)} if depths else {}
    with meter:
        loss = model(tokens, None, None, labels=tokens, packed_seq_params=packing, **further).sum()
        meter.part = (last, "backward")
        loss.backward()
        del loss

    usage, buffer_bytes = meter.usage()
    parts = [
        Part(own, usage.get((index, "forward"), Usage()), usage.get((index, "backward"), Usage()))
        for index, own in enumerate(weights)
    ]

    def parts_of(layers: list[Any]) -> list[Part]:
        return [parts[1 + kinds.index(layer)] for layer in layers]

    inner = map(parts_of, recipe.model.prediction_settings())
    by_depth = list(map(Depth, parts[head + 1 :: 2], inner, parts[head + 2 :: 2]))
    return Rehearsal(parts[0], parts_of(layers), parts[head], by_depth, hidden_bytes[0], buffer_bytes)


def _micro_batch(recipe: Recipe) -> tuple[Tensor, Any]:
    """Packed, each sample is taken for one document."""
    rows, length = recipe.training.micro_batch_size, recipe.data.sequence_length
    tokens = torch.empty(rows, length // recipe.parallel.context, dtype=torch.long, device=_META)
    if not recipe.data.pack:
        return tokens, None
    edges = torch.arange(rows + 1, dtype=torch.int32) * length
    return tokens.view(1, -1), PackedSeqParams(qkv_format="thd", cu_seqlens_q=edges, cu_seqlens_kv=edges)
