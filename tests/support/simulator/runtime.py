"""`torch.cuda` or `torch.npu` for the simulated devices."""

import collections
import contextlib
import os
import sys
import time
import types

import torch

from support.simulator import device as tensors

COUNT, MEMORY = 8, 80 * 2**30
CAPABILITY = (9, 0)


def _ignore(*arguments, **options):
    pass


def _synchronize(*arguments, **options):
    tensors.note(tensors.READ)


class Event:
    __init__ = wait = _ignore
    synchronize = _synchronize

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """Work is done when its call returns, so there is nothing to order."""

    __init__ = __enter__ = __exit__ = wait_stream = wait_event = _ignore
    synchronize, query = _synchronize, Event.query
    cuda_stream = 0

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return -1 if index is None else index


def _set_device(device):
    if _index(device) >= 0:
        torch._C._accelerator_setDeviceIndex(_index(device))


class _MadeCurrent:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = torch._C._accelerator_getDeviceIndex()
        _set_device(self.device)

    def __exit__(self, *exception):
        _set_device(self.before)


def _shared(kind):
    """What both runtimes have, under the same names."""
    generator, stream, name = torch.ops.simulator.default_generator(), Stream(), f"simulated {kind} device"
    properties = types.SimpleNamespace(name=name, total_memory=MEMORY)
    if kind == "cuda":
        vars(properties).update(major=CAPABILITY[0], minor=CAPABILITY[1], multi_processor_count=132, warp_size=32)

    def count():
        return 0 if kind == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") == "" else COUNT

    return {
        "is_available": lambda: count() > 0,
        "is_initialized": lambda: True,
        "device_count": count,
        "current_device": lambda: torch._C._accelerator_getDeviceIndex(),
        "set_device": _set_device,
        "device": _MadeCurrent,
        "synchronize": _synchronize,
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats", "set_stream"), _ignore),
        "get_device_name": lambda device=None: name,
        "get_device_properties": lambda device=None: properties,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: 0),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: 0),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generator.manual_seed),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=kind: generator.get_state(),
        "set_rng_state": lambda state, device=kind: generator.set_state(state),
        "is_current_stream_capturing": lambda: False,
        "Stream": Stream,
        "Event": Event,
        **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: stream),
        "stream": contextlib.nullcontext,
    }


def _install_cuda():
    functions = _shared("cuda") | {
        "_initialized": True,
        "_sleep": _ignore,
        "_is_in_bad_fork": lambda: False,
        "default_generators": (torch.ops.simulator.default_generator(),) * COUNT,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_memory_used": lambda device=None: 0,
    }
    assert functions.keys() <= vars(torch.cuda).keys()
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        vars(module).update({name: value for name, value in functions.items() if name in vars(module)})
    torch.backends.cuda.is_built = lambda: True
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    vars(torch.cuda.nvtx).update(range_push=_ignore, range_pop=_ignore, mark=_ignore)


def _install_npu():
    from support.ascend import operators, wheel

    functions = _shared("npu") | {"get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16]}
    assert functions.keys() <= set(wheel.exported("torch_npu/npu/__init__.py"))
    module = types.ModuleType("torch.npu")
    vars(module).update(functions, _is_in_bad_fork=lambda: False)
    torch._register_device_module("npu", module)
    sys.modules["torch_npu"] = operators.torch_npu()


def install(kind):
    _install_cuda() if kind == "cuda" else _install_npu()
