"""Lets a model run on the meta device, allocating as it would on a GPU. `plan` measures it there."""

from ssm_megatron.platforms import META
from ssm_megatron_patches import optional
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.deferred import install_with_deferred
from ssm_megatron_patches.devices import cpu
from ssm_megatron_patches.registry import Handle
from ssm_megatron_patches.versions import for_this_megatron


def patches() -> list[Patch]:
    return cpu.patches(META)


def adapt_to_meta() -> Handle:
    """In place of `adapt`, whatever devices the machine has."""
    return install_with_deferred(for_this_megatron([*optional.PATCHES, *patches()]), allow_clashes=True)
