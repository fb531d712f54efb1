"""Simulated devices of type "cuda" and "npu"; see CONTRIBUTING.md. None of this ships.

A process that starts with `environment(...)` has the devices from its first line, and so do the processes it starts.
"""

import importlib
import os
from pathlib import Path

from support.simulator import build

DEVICE = "TESTS_SIMULATED_DEVICE"
COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_HERE = Path(__file__).parent


def environment(device, transformer_engine=False):
    """The variables to add to a process's. `transformer_engine` is a version, or true for the one that fits."""
    build.library()
    folders = [_HERE / "startup", _HERE.parents[1], _HERE.parents[2]]
    if transformer_engine:
        folders.append(importlib.import_module("support.simulator.transformer_engine").folder(transformer_engine))
    return {
        DEVICE: device,
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])),
        # NVIDIA's driver shows no GPU for a name that it does not know. Only an empty value hides the simulated ones.
        "CUDA_VISIBLE_DEVICES": "simulated" if device == "cuda" else "",
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",  # it would compile for a real device
    }


def install(kind):
    """It cannot be undone, and must come before Megatron is imported."""
    for part in ("device", "runtime", "collectives", "kernels", "attention", "transformer_engine"):
        importlib.import_module(f"{__name__}.{part}").install(kind)
