"""Lets a model run on the meta device, allocating as it would on a GPU. `plan` measures it there."""

import functools
from collections.abc import Callable

from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends.interface import Request
from ssm_megatron.platforms import META
from ssm_megatron_patches import optional
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.deferred import install_with_deferred
from ssm_megatron_patches.devices import cpu, redirection
from ssm_megatron_patches.devices.redirection import ignore, replace
from ssm_megatron_patches.registry import Handle
from ssm_megatron_patches.versions import for_this_megatron


def adapt_to_meta() -> Handle:
    """In place of `adapt`, whatever devices the machine has."""
    patches = [
        *optional.PATCHES,
        *cpu.patches(),
        *redirection.of_torch(META),
        *redirection.of_megatron(META),
        *([] if isinstance(dispatch.load("triton"), str) else _triton_patches()),
    ]
    last_of_each = {patch.target: patch for patch in patches}
    return install_with_deferred(for_this_megatron(list(last_of_each.values())), allow_clashes=True)


def _triton_patches() -> list[Patch]:
    reason = "the Triton backend makes its buffers on the meta device, and launches nothing"
    return [
        Patch("ssm_megatron.ops.dispatch:PREFERRED", lambda preferred: preferred | {"meta": "triton"}, reason),
        Patch("ssm_megatron.ops.backends.triton:declines", _as_on_a_gpu, reason),
        Patch("ssm_megatron.ops.backends.triton.tiles:INTERPRETED", replace(False), reason, rebinds=False),
        Patch("triton.runtime.jit:KernelInterface.__getitem__", replace(lambda kernel, grid: ignore), reason),
    ]


def _as_on_a_gpu(declines: Callable[[Request], str | None]) -> Callable[[Request], str | None]:
    @functools.wraps(declines)
    def ask(request: Request) -> str | None:
        return declines(request._replace(device_type="cuda"))

    return ask
