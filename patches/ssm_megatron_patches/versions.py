"""Which patches the installed Megatron needs."""

import warnings

from ssm_megatron_patches.declaration import Patch, PatchWarning


def for_this_megatron(patches: list[Patch]) -> list[Patch]:
    from ssm_megatron.mcore import versions

    found, tested = versions.VERSION, versions.TESTED
    if f"{found.major}.{found.minor}" not in tested:
        message = f"megatron-core {found} is untested with ssm_megatron, which is tested with {' and '.join(tested)}"
        warnings.warn(message, PatchWarning, stacklevel=4)
    return [patch for patch in patches if not patch.only_if or getattr(versions, patch.only_if)]
