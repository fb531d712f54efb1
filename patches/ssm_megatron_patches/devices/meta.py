"""Lets a model run on the meta device, allocating as it would on a GPU. `plan` measures it there."""

from ssm_megatron.platforms import META
from ssm_megatron_patches import optional
from ssm_megatron_patches.deferred import install_with_deferred
from ssm_megatron_patches.devices import cpu, redirection
from ssm_megatron_patches.registry import Handle
from ssm_megatron_patches.versions import for_this_megatron


def adapt_to_meta() -> Handle:
    """In place of `adapt`, whatever devices the machine has."""
    patches = [
        *optional.PATCHES,
        *cpu.patches(),
        *redirection.of_torch(META),
        *redirection.of_megatron(META),
    ]
    last_of_each = {patch.target: patch for patch in patches}
    return install_with_deferred(for_this_megatron(list(last_of_each.values())), allow_clashes=True)
