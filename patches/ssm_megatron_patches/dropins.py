"""Serves `mamba_ssm` and `causal_conv1d` from our operators."""

import dataclasses
import functools
import importlib.machinery
import importlib.util
import inspect
import sys
import types
from typing import Any

from megatron.core.ssm import mamba_mixer

from ssm_megatron.dropins import MODULES
from ssm_megatron_patches.declaration import Patch

_MIXER = "megatron.core.ssm.mamba_mixer"
_REASON = "ssm_megatron's operators serve it"
# The names under which Megatron keeps what it imported, or None if the import failed.
_IMPORTED = {
    "causal_conv1d": [
        (f"{_MIXER}:causal_conv1d_fn", "causal_conv1d_fn", ""),
        (f"{_MIXER}:causal_conv1d_update", "causal_conv1d_update", "MIXER_IMPORTS_DECODE_KERNELS"),
        (f"{_MIXER}:causal_conv1d_varlen_states", "causal_conv1d_varlen_states", "MIXER_IMPORTS_DECODE_KERNELS"),
        (f"{_MIXER}:causal_conv1d_update_cuda", "causal_conv1d_update", "HAS_MODULE_FOR_CONVOLUTION"),
        ("megatron.core.ssm.causal_conv1d:causal_conv1d_fn", "causal_conv1d_fn", "HAS_MODULE_FOR_CONVOLUTION"),
    ],
    "mamba_ssm": [
        (f"{_MIXER}:mamba_chunk_scan_combined", "mamba_chunk_scan_combined", ""),
        (f"{_MIXER}:mamba_split_conv1d_scan_combined", "mamba_split_conv1d_scan_combined", ""),
        (f"{_MIXER}:selective_state_update", "selective_state_update", "MIXER_IMPORTS_DECODE_KERNELS"),
        (f"{_MIXER}:RMSNormGated", "RMSNorm", ""),
    ],
}


def patches(always: bool) -> list[Patch]:
    served = [package for package in _IMPORTED if always or not _is_installed(package)]
    own = [patch for package in served for patch in (*_module_patches(package), *_megatron_patches(package))]
    filled_in = _convolutions_for_real_mamba() if "causal_conv1d" in served else []
    return list({patch.target: patch for patch in (*filled_in, *own)}.values())


def _is_installed(package: str) -> bool:
    if package in sys.modules:  # None there marks a package as broken, and a patcher's dummy has no file
        return getattr(sys.modules[package], "__file__", None) is not None
    return importlib.util.find_spec(package) is not None


def _put(target: str, value: Any, only_if: str = "") -> Patch:
    return Patch(target, lambda _: value, _REASON, may_be_missing=True, only_if=only_if)


def _module_patches(package: str) -> list[Patch]:
    """Each of our modules lies over the real one, if there is one, and has the rest of its names and submodules."""
    paths = [name.split(".") for name in MODULES if name.partition(".")[0] == package]
    modules: dict[str, types.ModuleType] = {}
    functions = []
    for name in sorted({".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}):
        real, ours = _real_names(name), MODULES.get(name, {})
        modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(real | ours)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
        # Code that has already imported the real package gets our functions. Its classes stay, and run on those
        # functions: a live model would otherwise fail its own `isinstance`, and take an RMS norm for a LayerNorm.
        functions += [_put(f"{name}:{key}", ours[key]) for key in ours if inspect.isfunction(real.get(key))]
    return [*functions, *(_put(name, module) for name, module in modules.items())]


def _real_names(module: str) -> dict[str, Any]:
    if not _is_installed(module.partition(".")[0]):
        return {}
    try:
        names = vars(importlib.import_module(module))
    except ImportError:  # this version has no such module
        return {}
    return {key: value for key, value in names.items() if key in ("__file__", "__path__") or not key.startswith("__")}


def _convolutions_for_real_mamba() -> list[Patch]:
    """Its modules that were imported without `causal_conv1d` hold None under these names."""
    served = _functions_of("causal_conv1d")
    # Older versions call the extension itself, with the same arguments, as soon as they find `causal_conv1d_fn`.
    halves = {key.removesuffix("_function"): value for key, value in MODULES["causal_conv1d.cpp_functions"].items()}
    served["causal_conv1d_cuda"] = types.SimpleNamespace(**halves)
    return [
        dataclasses.replace(_put(f"{name}:{key}", served[key]), rebinds=False)
        for name, module in list(sys.modules.items())
        if name.startswith("mamba_ssm.") and getattr(module, "__file__", None)
        for key in served
        if key in vars(module)
    ]


def _functions_of(package: str) -> dict[str, Any]:
    modules = [members for name, members in MODULES.items() if name.partition(".")[0] == package]
    return {key: value for members in modules for key, value in members.items() if inspect.isfunction(value)}


def _megatron_patches(package: str) -> list[Patch]:
    served = _functions_of(package) | MODULES["mamba_ssm.ops.triton.layernorm_gated"]
    own = [_put(target, served[name], only_if) for target, name, only_if in _IMPORTED[package]]
    own.append(_put(f"megatron.core.utils:_{package}_version", None))  # it remembers the version
    if package == "mamba_ssm":
        own += [_put(f"{_MIXER}:HAVE_MAMBA_SSM", True), _put(f"{_MIXER}:ExtendedRMSNorm", _sharded(served["RMSNorm"]))]
    return own


@functools.cache
def _sharded(norm: type) -> type:
    """Megatron's subclass of the gated norm is a mock if the package was absent when Megatron was imported."""

    class ExtendedRMSNorm(norm):
        def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
            return mamba_mixer.make_sharded_tensors_for_checkpoint(
                self.state_dict(keep_vars=True),
                prefix,
                {"weight": 0},
                sharded_offsets,
                tp_group=vars(self).get("tp_group") or mamba_mixer.parallel_state.get_tensor_model_parallel_group(),
                dp_cp_group=metadata["dp_cp_group"],
            )

    return ExtendedRMSNorm
