"""Transformer Engine's real Python, from its wheel, over stand-ins for its compiled functions.

A function with no stand-in raises when it is called. To add one, write it with `@kernel` in one of `_STAND_INS`.
"""

import collections
import enum
import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path

from support.downloads import unpacked_wheel

_FOR_MEGATRON = {"0.16": "2.9.0", "0.21": "2.21.0"}
_STAND_INS = ("attention", "dense", "optimizers", "userbuffers")
_COMPILED_FOR_A_GPU = (
    "transformer_engine",
    "apex",
    "amp_C",
    "flash_attn",
    "flash_attn_3",
    "mamba_ssm",
    "causal_conv1d",
)
_ENUMERATIONS = r"DType(?=\.k(?!X))|NVTE\w+|FP8[FB]wdTensors|CommOverlapType|\w+(?:Tensor|Map)Format|QBHistogramMode"
_MEMBER = re.compile(rf"\b({_ENUMERATIONS})\.((?:k|NVTE_)\w+|[A-Z][A-Z0-9_]+\b)")


def folder(version=True):
    if version is True:
        version = _FOR_MEGATRON[".".join(importlib.metadata.version("megatron-core").split(".")[:2])]
    return unpacked_wheel("transformer-engine", version, (".py", "METADATA"))


def _absent(name):
    """It may stand for a function or for a class, which annotations and base lists name."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*arguments, **options):
        raise NotImplementedError(f"the simulator has no stand-in for Transformer Engine's {name}")

    return type(name, (), {"__new__": refuse})


def _enumerations(home):
    """The extension's enumerations, with the members that this version's Python names."""
    members = collections.defaultdict(set)
    for path in (home / "pytorch").rglob("*.py"):
        for name, member in _MEMBER.findall(path.read_text()):
            members[name].add(member)
    enumerations = {name: enum.IntEnum(name, sorted(found)) for name, found in members.items()}
    return {f"NVTE{name}": value for name, value in enumerations.items()} | enumerations  # it shortens some names


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, home):
        self.home = home

    def find_spec(self, name, path, target=None):
        if name in ("transformer_engine_torch", "transformer_engine.pytorch.onnx_extensions", "transformer_engine.jax"):
            return importlib.machinery.ModuleSpec(name, self)
        if name == "transformer_engine.common":
            return importlib.util.spec_from_file_location(
                name, self.home / "common/__init__.py", loader=self, submodule_search_locations=[f"{self.home}/common"]
            )
        return None

    def exec_module(self, module):
        if module.__name__ == "transformer_engine.jax":
            raise ImportError("the simulator has no JAX")
        if module.__name__ == "transformer_engine.common":
            self._without_libraries(module)
            return
        if module.__name__ == "transformer_engine_torch":
            vars(module).update(_enumerations(self.home))
            for part in _STAND_INS:
                functions = vars(importlib.import_module(f"{__name__}.{part}")).items()
                vars(module).update({name: f for name, f in functions if getattr(f, "is_kernel", False)})
            module.__all__ = [name for name in vars(module) if not name.startswith("_")]
        module.__getattr__ = lambda name: vars(module).setdefault(name, _absent(name))

    @staticmethod
    def _without_libraries(module):
        os.environ["NVTE_PROJECT_BUILDING"] = "1"  # its own switch for loading none of CUDA's libraries
        importlib.machinery.SourceFileLoader(module.__name__, module.__spec__.origin).exec_module(module)
        del os.environ["NVTE_PROJECT_BUILDING"]
        module.load_framework_extension = lambda framework: None


def install(kind):
    for name in _COMPILED_FOR_A_GPU:  # installed ones would launch real kernels on the host's memory
        if (spec := importlib.util.find_spec(name)) and str(spec.origin).startswith(sysconfig.get_path("platlib")):
            sys.modules[name] = None
    if spec := importlib.util.find_spec("transformer_engine"):
        sys.meta_path.insert(0, _Finder(Path(spec.origin).parent))
