"""Every change that ssm_megatron makes to another package. Importing this changes nothing; `apply` does."""

import torch

from ssm_megatron import backends
from ssm_megatron_patches import cpu, optimizer, optional
from ssm_megatron_patches.registry import Handle, Patch, PatchError, install, status

__all__ = ["Handle", "PatchError", "apply", "status"]


def apply(backend: str = "auto") -> Handle:
    """Applies all patches or none. The handle's `undo()`, or leaving it as a `with` block, restores the originals.

    `backend` becomes the backend of operators that are called with "auto". On a machine with no GPU,
    megatron-core is also adapted to the CPU.
    """
    backends.check_name(backend)
    patches = [*optimizer.PATCHES, *optional.PATCHES]
    if not torch.cuda.is_available():
        patches += cpu.patches()
    if backend != "auto":
        patches.append(Patch("ssm_megatron.backends:DEFAULT", lambda _: backend, f"the backend is {backend}"))
    return install(patches)
