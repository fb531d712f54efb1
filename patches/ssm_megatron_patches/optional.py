"""Keeps a broken or absent optional package from stopping a run."""

import importlib
import importlib.util
import logging
import sys

from ssm_megatron_patches.registry import Patch

PATCHES = [
    Patch(
        "megatron.core.transformer.moe.moe_utils:te_general_gemm",
        lambda original: original,
        "the MoE router reads this name, which is not defined without Transformer Engine",
        may_be_missing=True,
    )
]

# Megatron tries each of these, and survives only an ImportError.
_OPTIONAL = ("transformer_engine", "apex", "mamba_ssm", "causal_conv1d", "flash_attn", "triton")


def hide_broken_packages() -> None:
    """Makes each one that raises on import look absent. Call it before Megatron is imported."""
    for name in _OPTIONAL:
        if name in sys.modules or importlib.util.find_spec(name) is None:
            continue
        try:
            importlib.import_module(name)
        except Exception as error:
            sys.modules[name] = None  # type: ignore[assignment]
            reason = f"{type(error).__name__}: {error}"
            logging.getLogger("ssm_megatron").warning("running without %s, whose import fails with %s", name, reason)
