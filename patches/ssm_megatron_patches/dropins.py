"""Serves `mamba_ssm` and `causal_conv1d` from our operators."""

import functools
import importlib.machinery
import importlib.util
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
    return [patch for package in served for patch in (*_module_patches(package), *_megatron_patches(package))]


def _is_installed(package: str) -> bool:
    if package in sys.modules:  # None there marks a package as broken, and a patcher's dummy has no file
        return getattr(sys.modules[package], "__file__", None) is not None
    return importlib.util.find_spec(package) is not None


def _put(target: str, value: Any, only_if: str = "") -> Patch:
    return Patch(target, lambda _: value, _REASON, may_be_missing=True, only_if=only_if)


def _module_patches(package: str) -> list[Patch]:
    paths = [name.split(".") for name in MODULES if name.partition(".")[0] == package]
    modules: dict[str, types.ModuleType] = {}
    for name in sorted({".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}):
        modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(MODULES.get(name, {}))
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, modules[name])
    # What was already imported from the real package is reached through the real package's own names.
    real = [
        _put(f"{name}:{attribute}", value)
        for name in modules
        for attribute, value in MODULES.get(name, {}).items()
        if callable(value) and getattr(sys.modules.get(name), "__file__", None)
    ]
    return [*real, *(_put(name, module) for name, module in modules.items())]


def _megatron_patches(package: str) -> list[Patch]:
    served = {name: value for attributes in MODULES.values() for name, value in attributes.items()}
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
