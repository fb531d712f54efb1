"""Autograd's record of one eager call inside a compiled graph, which keeps what the kernels saved for backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

_EAGER_KEYS = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.ADInplaceOrView,
    DispatchKey.Conjugate,
    DispatchKey.Negative,
    DispatchKey.ZeroTensor,
)


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """The dispatcher turns off the layers above a custom operator while it runs. FFTs' gradients need `Conjugate`."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in _EAGER_KEYS:
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


class _View(NamedTuple):
    name: str  # of the input
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Saving:
    """A compiled graph may overwrite an input after the call, and make it anew for backward. So none is saved."""

    def __init__(self, leaves: dict[str, Tensor]) -> None:
        self.inputs = leaves
        self.storages: set[torch.UntypedStorage] = set()  # of all that is saved

    def pack(self, tensor: Tensor) -> Tensor | _View:
        storage, is_borrowed = tensor.untyped_storage(), False
        for name, leaf in self.inputs.items():
            if tensor is leaf or (tensor._base is leaf and tensor.dtype == leaf.dtype):
                return _View(name, tensor.shape, tensor.stride(), int(tensor.storage_offset() - leaf.storage_offset()))
            is_borrowed = is_borrowed or storage is leaf.untyped_storage()
        if is_borrowed:
            return tensor.detach().clone()
        self.storages.add(storage)
        return tensor.detach()

    def unpack(self, saved: Tensor | _View) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        given = self.inputs[saved.name]
        return given.as_strided(saved.shape, saved.strides, given.storage_offset() + saved.offset)


class Tape:
    def __init__(self) -> None:
        self.leaves: dict[str, Tensor] = {}

    def record(self, operator: Callable[..., list[Tensor]], arguments: dict[str, Any]) -> list[Tensor]:
        for name, value in arguments.items():
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                self.leaves[name] = value.detach().requires_grad_()
        self.saving = _Saving(self.leaves)
        with torch.enable_grad(), saved_tensors_hooks(self.saving.pack, self.saving.unpack):
            outputs = operator(**(arguments | self.leaves))
            self.edges = [get_gradient_edge(output) for output in outputs]
        return [output.detach() for output in outputs]

    def fits(self, arguments: dict[str, Any]) -> bool:
        """Whether these inputs are laid out as the recorded ones were."""
        return all(_steps(leaf) == _steps(arguments[name]) for name, leaf in self.leaves.items())

    def gradients(self, arguments: dict[str, Any], names: list[str], d_outputs: Sequence[Tensor]) -> list[Tensor]:
        self.saving.inputs, leaves = arguments, [self.leaves[name] for name in names]
        found = torch.autograd.grad(self.edges, leaves, d_outputs, retain_graph=True, materialize_grads=True)
        self.saving.inputs = self.leaves
        return list(found)


def _steps(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
