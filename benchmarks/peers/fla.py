"""flash-linear-attention's Triton convolution and delta rules."""

import functools
import importlib
import os
import sys
import warnings
from types import ModuleType, SimpleNamespace

from benchmarks.peers import download

_DELTA_PACKAGES = tuple(
    f"fla.{name}" for name in ("ops.gated_delta_rule", "ops.kda", "ops.gla", "ops.common", "ops.utils", "modules.norm")
)


def _imported(name: str) -> ModuleType:
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep the tiles that it chose for another length
    if (folder := str(download.folder(download.FLA))) not in sys.path:
        sys.path.insert(0, folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Triton is not supported")
        return importlib.import_module(name)


def describe_h100(shared_bytes: int) -> None:
    """Its kernels' configurations follow from the GPU that it finds, so this must come before any is imported."""
    hardware = _imported("fla.utils.hardware")
    facts = dict.fromkeys(("IS_NVIDIA", "IS_NVIDIA_HOPPER", "IS_TF32_SUPPORTED", "IS_BF16X3_SUPPORTED"), True)

    def has_shared_memory_of(arch: str = "none", tensor_idx: int | None = 0) -> bool:  # a meta tensor has no index
        return bool(shared_bytes >= hardware.Backend.get_shared_memory(arch))

    for module in (hardware, sys.modules["fla.utils"]):
        vars(module).update(facts, maxnreg_kwargs={"maxnreg": 255}, check_shared_mem=has_shared_memory_of)


@functools.cache
def fla_conv() -> ModuleType:
    """The module of `causal_conv1d` and `causal_conv1d_update`. With TRITON_INTERPRET=1 they take CPU tensors."""
    from benchmarks.peers import interpreter

    module = _imported("fla.modules.causal_conv1d.ops")
    if interpreter.active():
        interpreter.adapt([module])
    return module


@functools.cache
def fla_delta() -> SimpleNamespace:
    """`gated`, `by_channel` and the decode `step`, their `modules`, and whether the first `refuses_backward` here."""
    from benchmarks.peers import interpreter

    ops, found = _imported("fla.ops"), sys.modules["fla.utils"]
    modules = [module for name, module in sys.modules.items() if name.startswith(_DELTA_PACKAGES)]
    if interpreter.active():
        interpreter.adapt(modules)
        interpreter.let_counters_be_cast(modules)
    return SimpleNamespace(
        gated=ops.chunk_gated_delta_rule,
        by_channel=ops.chunk_kda,
        step=ops.fused_recurrent_gated_delta_rule,
        modules=modules,
        refuses_backward=found.IS_NVIDIA_HOPPER and not found.TRITON_ABOVE_3_7_1,
    )
