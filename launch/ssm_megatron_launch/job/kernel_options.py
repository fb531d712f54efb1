"""`--backend` and `--npu`, for the commands that take no recipe."""

from collections.abc import Mapping, Sequence
from typing import Any

from ssm_megatron import platforms
from ssm_megatron.settings.keys import checked_keys, validated
from ssm_megatron.settings.reading import merge, parse_override
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.sections.execution import Kernels


def parse_switches(words: Sequence[str]) -> dict[str, Any]:
    switches: dict[str, Any] = {}
    for word in words:
        switches = merge(switches, parse_override(word, "triton=true"))
    return switches


def checked_kernels(backend: str, npu: Mapping[str, Any]) -> Kernels:
    kernels = validated(Kernels, checked_keys({"backend": backend, "npu": dict(npu)}, "command line", Kernels))
    if npu and "npu" not in (backend, (platform := platforms.current()).preferred_backend):
        raise UserError(
            f"--npu would have no effect: it sets the npu backend's switches, and this is a {platform.noun}"
        )
    return kernels
