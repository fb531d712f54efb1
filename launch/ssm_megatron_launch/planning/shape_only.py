"""Runs torch's operators on floats that have shapes and no values.

Integers keep theirs, on the CPU, because the MoE's dispatcher reads its counts to size the experts' inputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ATEN = torch.ops.aten
_META, _CPU = torch.device("meta"), torch.device("cpu")


def run(operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    tensors = tensors_in((arguments, options))
    on_meta = [tensor.is_meta for tensor in tensors]
    if operator is _ATEN.topk.default and all(on_meta):
        values, indices = operator(*arguments, **options)
        return values, _even_choice(indices, arguments[0].shape[-1])
    if operator is _ATEN.masked_select.default and on_meta == [True, False]:
        return tensors[0].new_empty(int(tensors[1].sum()))
    if operator is _ATEN._to_copy.default and not _is_inexact(dtype := options.get("dtype") or tensors[0].dtype):
        if all(on_meta) and _is_inexact(tensors[0].dtype):
            return torch.zeros(tensors[0].shape, dtype=dtype, device=_CPU)  # a blank map, for the router to mark
        if not any(on_meta):
            return operator(*arguments, **options | {"device": _CPU})
    if not tensors and options.get("device") == _META:
        result = operator(*arguments, **options)
        return result if _is_inexact(result.dtype) else operator(*arguments, **options | {"device": _CPU})
    if any(on_meta) and not all(on_meta):
        arguments, options = tree_map_only(Tensor, _shape_only, (arguments, options))
    result = operator(*arguments, **options)
    if isinstance(result, Tensor) and tensors and not any(on_meta) and not operator._schema.is_mutable:
        return _shape_only(result) if _is_inexact(result.dtype) and not operator.is_view else result
    return result


def tensors_in(tree: Any) -> list[Tensor]:
    """Operators take only tuples, lists and dictionaries, and torch's general `tree_leaves` is slow."""
    if isinstance(tree, (tuple, list, dict)):
        return [tensor for own in (tree.values() if isinstance(tree, dict) else tree) for tensor in tensors_in(own)]
    return [tree] if isinstance(tree, Tensor) else []


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _shape_only(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _even_choice(indices: Tensor, candidates: int) -> Tensor:
    """The candidates are taken in turn, as by a router that is in balance."""
    return (torch.arange(indices.numel(), device=_CPU) % candidates).view(indices.shape)
