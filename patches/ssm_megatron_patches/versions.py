"""Which patches the installed Megatron needs."""

import warnings

from packaging.specifiers import SpecifierSet

from ssm_megatron_patches.declaration import Patch, PatchWarning


def for_this_megatron(patches: list[Patch]) -> list[Patch]:
    from ssm_megatron.mcore.versions import TESTED, VERSION

    if f"{VERSION.major}.{VERSION.minor}" not in TESTED:
        message = f"megatron-core {VERSION} is untested with ssm_megatron, which is tested with {' and '.join(TESTED)}"
        warnings.warn(message, PatchWarning, stacklevel=4)
    return [patch for patch in patches if VERSION in SpecifierSet(patch.versions)]
