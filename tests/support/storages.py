"""What tensors hold, which unlike resident memory is exact."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Storages(TorchDispatchMode):
    """Follows the floating-point memory that operators return, on any device. Tables of indices are left out."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    @property
    def held(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, self.held)
        return result
