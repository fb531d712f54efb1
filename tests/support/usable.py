"""Importing this hides what the commands would hide before they import Megatron, such as a GPU's libraries on a CPU."""

from importlib.util import find_spec

if find_spec("megatron") and (find_spec("transformer_engine") or find_spec("apex")):
    from ssm_megatron_patches import optional

    optional.hide_broken_packages()
    if find_spec("apex"):
        optional.hide_unusable_apex()
