"""Keeps a broken or absent optional package from stopping a run."""

import functools
import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssm_megatron import apex, platforms
from ssm_megatron_patches.declaration import Patch


def _unless_shipped(compile_helpers: Callable[[], None]) -> Callable[[], None]:
    has_makefile = Path(inspect.unwrap(compile_helpers).__code__.co_filename).with_name("Makefile").exists()
    return functools.wraps(compile_helpers)(lambda: compile_helpers() if has_makefile else None)


def _only_with_nvcc(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def wrapper(*arguments: Any) -> None:
        from torch.utils.cpp_extension import CUDA_HOME

        if platforms.current().has_cuda_extensions and CUDA_HOME and Path(CUDA_HOME, "bin/nvcc").exists():
            load(*arguments)

    return wrapper


PATCHES = [
    Patch(
        "megatron.legacy.fused_kernels:load",
        _only_with_nvcc,
        "it compiles nothing, but asks nvcc for its version, and torch's wheels bring no nvcc",
        on_import=True,
    ),
    Patch(
        "megatron.core.datasets.utils:compile_helpers",
        _unless_shipped,
        "it runs make, and a wheel has the compiled helpers but no Makefile",
    ),
    Patch(
        "megatron.core.transformer.moe.moe_utils:te_general_gemm",
        lambda original: original,
        "the MoE router reads this name, which is not defined without Transformer Engine",
        may_be_missing=True,
    ),
]

_ENGINE = "transformer_engine"
# Megatron tries each of these, and survives only an ImportError.
_OPTIONAL = (_ENGINE, "apex", "mamba_ssm", "causal_conv1d", "flash_attn", "triton")


def mindspeed_is_loaded() -> bool:
    """It brings its own stand-ins for apex and Transformer Engine, and its own adaptation to its device."""
    return "mindspeed.patch_utils" in sys.modules and "torch_npu.contrib.transfer_to_npu" in sys.modules


def hide_unusable_apex() -> Callable[[], None]:
    """Megatron would take any package named apex for a compiled one. Returns a function that shows it again."""
    if mindspeed_is_loaded() or sys.modules.get("apex", True) is None or not all(map(apex.problem, ("adam", "norms"))):
        return lambda: None
    hidden = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "apex"}
    sys.modules.update(dict.fromkeys(["apex", *hidden]))  # type: ignore[arg-type]

    def show() -> None:
        del sys.modules["apex"]
        sys.modules.update(hidden)

    return show


def hide_broken_packages(needs_transformer_engine: bool = True) -> None:
    """Makes each one that raises on import look absent. Call it before Megatron is imported.

    Raises a `VersionError` if Transformer Engine imports, but Megatron cannot be imported beside it.
    """
    if _is_waiting(_ENGINE) and not (needs_transformer_engine and platforms.current().has_cuda_extensions):
        _hide(_ENGINE)  # Megatron would take its Adam and norms, which run only on a GPU
    for name in filter(_is_waiting, _OPTIONAL):
        try:
            importlib.import_module(name)
            if name == _ENGINE:  # the package hides this part's failure, and Megatron then trips over it
                importlib.import_module(f"{_ENGINE}.pytorch")
        except Exception as error:
            _hide(name)
            reason = f"{type(error).__name__}: {error}"
            logging.getLogger("ssm_megatron").warning("running without %s, whose import fails with %s", name, reason)
    if sys.modules.get(_ENGINE) is not None:
        show_apex = hide_unusable_apex()
        try:
            importlib.import_module("ssm_megatron.mcore")
        finally:
            show_apex()


def _is_waiting(name: str) -> bool:
    """Whether it is installed, and not yet imported."""
    return name not in sys.modules and importlib.util.find_spec(name) is not None


def _hide(package: str) -> None:
    parts = [name for name in sys.modules if name.startswith(f"{package}.")]
    sys.modules.update(dict.fromkeys([package, *parts]))  # type: ignore[arg-type]
