"""The simulated device's tensors and operators, and a record of what runs on it."""

import contextlib
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from support.simulator import build

KEYS = {"cuda": "CUDA", "npu": "PrivateUse1"}
READ = "read on the host"
# These only rewrite a tensor's sizes and strides.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "resize_")
# These have one kernel for all devices, which then looks at the device to choose another.
_CHOOSERS = {"cuda": ("copy_", "convolution", "convolution_backward"), "npu": ("copy_",)}
_INDEXERS = ("index", "index_put_", "_index_put_impl_")
_libraries, _recorders = [], []


def is_on_device(value):
    return torch.is_tensor(value) and value.device.type in KEYS


def to_host(tensor):
    """The same memory as a CPU tensor. It is no copy, and does not count as a read."""
    return _alias(tensor, torch.device("cpu")) if is_on_device(tensor) else tensor


def to_device(tensor, device):
    return tensor if device.type == "cpu" else _alias(tensor, device)


def _alias(tensor, device):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.ops.simulator.alias.default(tensor, device)


@contextlib.contextmanager
def recording(record):
    """Calls `record(operator, its tensors on the device)` for all that runs there. A read is called `READ`."""
    _recorders.append(record)
    torch.ops.simulator.set_recording(True)
    try:
        yield
    finally:
        _recorders.remove(record)
        torch.ops.simulator.set_recording(bool(_recorders))


class Read(NamedTuple):
    """A wait of the host for the device. `stack` is the Python calls that led to it, each as "file:line"."""

    stack: tuple[str, ...]

    def __repr__(self):
        return " < ".join("/".join(Path(frame).parts[-2:]) for frame in self.stack[:-4:-1])


@contextlib.contextmanager
def reads():
    """A list that gains a `Read` for each value fetched, each shape that depends on values, and each `synchronize`."""
    found, here = [], str(Path(__file__).parent)

    def record(name, tensors):
        if name == READ:
            frames = (frame for frame in traceback.extract_stack() if not frame.filename.startswith(here))
            found.append(Read(tuple(f"{frame.filename}:{frame.lineno}" for frame in frames)))

    with recording(record):
        yield found


def note(name, tensors=()):
    for record in _recorders:
        record(name, [tensor for tensor in tensors if is_on_device(tensor)])


def _ran(name, tensors, may_wait):
    name = name.removeprefix("aten::")
    if name in _INDEXERS:  # only a mask has to be counted first
        may_wait = any(t.dtype == torch.bool and is_on_device(t) for t in tensors[1 : None if name == "index" else -1])
        if name != "index" and len(tensors) == 3 and not is_on_device(tensors[-1]):
            may_wait = False  # torch runs `x[mask] = number` as masked_fill_
    fetches = name == "_local_scalar_dense" or (name == "copy_" and not is_on_device(tensors[0]))
    if not fetches:
        note(name, tensors)
    if fetches or may_wait:
        note(READ, tensors)


def _bindings(kind):
    """For each way to run an operator, the operators that take it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ways = {"on_host": [], "as_is": [], "decomposed": []}
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base = name.partition(".")[0]
        if space != "aten" or not (has_kernel(full, "CPU") or has_kernel(full, KEYS[kind]) or name in _CHOOSERS[kind]):
            continue
        if not has_kernel(full, "CompositeImplicitAutograd"):
            ways["as_is" if base in _VIEWS else "on_host"].append(name)
        elif has_kernel(full, KEYS[kind]):
            ways["decomposed"].append(name)
    return ways


def _copy(storage, device=None, non_blocking=False):
    """For `deepcopy` and unpickling. torch's own would ask the real allocator."""
    source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return source.to(device or storage.device, copy=True).untyped_storage()


def install(kind):
    if kind == "npu":
        torch.utils.rename_privateuse1_backend(kind)
        torch.utils.generate_methods_for_privateuse1_backend()
    torch.ops.load_library(build.library())
    torch.ops.simulator.install(kind)
    _libraries.append(own := torch.library.Library("simulator", "IMPL"))
    own.impl("record", _ran, "CPU")
    for how, names in _bindings(kind).items():
        torch.ops.simulator.bind(how, names)
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.UntypedStorage.clone = _copy
    torch.storage._to = lambda storage, device, *_: storage if storage.device == device else _copy(storage, device)
