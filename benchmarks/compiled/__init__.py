"""How long each shipped layer's kernels take to compile for sm_90, and whether a new length compiles more."""

import os
import tempfile
from typing import Any

import torch

from benchmarks.figures import Figure, Record
from ssm_megatron import mixers

_LENGTHS = (8192, 100, 2048, 3001, 131_072)
_NO_DATA = ["data.path=unused", "data.tokenizer=bytes"]


def layers() -> dict[str, tuple[int, Any]]:
    """The mixers of the full-size recipes, with their hidden sizes."""
    from ssm_megatron_launch.recipes import load_recipe

    found = {}
    for name, kind in (("mamba2-2.7b", "mamba2"), ("nemotron-h-8b", "mamba2"), ("mamba-2.8b", "mamba1")):
        model = load_recipe(name, _NO_DATA).model
        found[name] = (model.hidden_size, getattr(model, kind))
    model = load_recipe("evo2-7b", _NO_DATA).model
    for index, name in enumerate(model.settings_of("hyena").filter_names[:3]):
        found[f"evo2-7b, {name}"] = (model.hidden_size, model.settings_of("hyena").for_layer(index))
    return found


def run(record: Record) -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        from triton.backends.compiler import GPUTarget

        from benchmarks.compiled.offline import Compiled, compile_instead_of_launching

        kernels: list[Compiled] = []
        compile_instead_of_launching(GPUTarget("cuda", 90, 32), kernels.append)
        chosen = {"toy": (64, mixers.Mamba1Config())} if record.toy else layers()
        began = _cpu_seconds()
        for name, (hidden_size, settings) in chosen.items():
            with torch.device("meta"):
                mixer = mixers.Mixer.by_settings[type(settings)](hidden_size, settings, backend="triton").bfloat16()
            kernels.clear()
            start = _cpu_seconds()
            _step(mixer, _LENGTHS[0])
            seconds, first = _cpu_seconds() - start, len(kernels)
            record.add(Figure("Cold start", name, "s", seconds, target=("<=", 60), note=f"{first} new kernels"))
            for length in _LENGTHS[1:]:
                _step(mixer, length)
            note = ", ".join(kernel.kernel.name for kernel in kernels[first:])
            record.add(Figure("Compiled for new lengths", name, "", len(kernels) - first, target=("<=", 0), note=note))
        record.add(Figure("Cold start", "all of them", "s", _cpu_seconds() - began))


def _cpu_seconds() -> float:
    """With those of ptxas, which is a process of its own."""
    return sum(os.times()[:4])


def _step(mixer: mixers.Mixer, length: int) -> None:
    output = mixer(torch.empty(length, 1, mixer.hidden_size, dtype=torch.bfloat16, device="meta"))
    output.backward(torch.empty_like(output))
