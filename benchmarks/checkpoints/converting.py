"""The memory that `convert` takes in each direction, for a model whose layers are far larger than any tensor."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.context.resident import added_mib, return_freed_memory
from ssm_megatron.convert.blocks import Block, blocks_of, largest_weight
from ssm_megatron.convert.megatron_files import write_megatron
from ssm_megatron.settings.reading import write_yaml
from ssm_megatron_launch import convert
from ssm_megatron_launch.recipes.sections.model import Model


class Memory(NamedTuple):
    """In MiB. The last two are rises in resident memory, mapped files included."""

    model: float
    largest_layer: float
    largest_tensor: float
    to_hf: float
    to_megatron: float


def converting(folder: Path, width: int, experts: int) -> Memory:
    return_freed_memory()
    _round_trip(folder / "warm-up", 64, 2)
    return _round_trip(folder / "measured", width, experts)


def _round_trip(folder: Path, width: int, experts: int) -> Memory:
    keys: dict[str, Any] = {"layers": "ME*E", "hidden_size": width, "vocab_size": 4 * width, "tie_embeddings": False}
    keys["moe"] = {"experts": experts, "top_k": 2, "size": width, "shared_size": width}
    keys["moe"] |= {"activation": "relu2", "scores": "sigmoid", "router_bias": True}
    blocks = blocks_of(Model.model_validate(keys))
    (ours := folder / "ours").mkdir(parents=True)
    write_megatron(ours, blocks, _ones)
    (ours / "model.yaml").write_text(write_yaml({"version": 2, "model": keys, "precision": "fp32"}))
    layers = [sum(math.prod(weight.shape) for weight in block.weights.values()) for block in blocks]
    model, layer, tensor = (4 * values / 2**20 for values in (sum(layers), max(layers), largest_weight(blocks)))
    return Memory(
        model,
        layer,
        tensor,
        added_mib(lambda: convert(ours, folder / "theirs", "hf")),
        added_mib(lambda: convert(folder / "theirs", folder / "again", "megatron")),
    )


def _ones(block: Block, name: str, expert: int | None = None) -> Tensor:
    return torch.ones(block.weights[name].shape[expert is not None :])
