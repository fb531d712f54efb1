"""Squares a graft's settings with the script that is building the model."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssm_megatron.settings.graft import STOCK_KIND, GraftSettings, graft_settings
from ssm_megatron_patches import flags
from ssm_megatron_patches.declaration import PatchWarning


def reconciled(settings: GraftSettings, words: Sequence[str], config: Any, of_spec: GraftSettings) -> GraftSettings:
    """`settings`, over the script's defaults, over the settings of the spec. But a spec's seed is over `--seed`."""
    _check_one_megatron()
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    # The generators' seeds differ between pipeline stages, and the argument does not.
    seed = {"seed": getattr(arguments, "seed", None)}
    whole = graft_settings(seed, of_spec.given(), flags.defaults_in(arguments), settings.given())
    if whole.context_layout == "contiguous" and settings.context_layout is None:  # too late to patch the batches
        raise ValueError(f"give --context-parallel-algo {arguments.context_parallel_algo}, the script's default")  # type: ignore[union-attr]
    has_size = "expand" in whole.overrides(STOCK_KIND) or config.mamba_num_heads is not None
    if not has_size and flags.has_mindspeed_flags(words):
        _warn("MindSpeed-LLM's flags are given without --mamba-expand: its default is 1, and here it is 2")
    if getattr(arguments, "reset_attention_mask", False):
        if config.context_parallel_size > 1:
            raise ValueError("under context parallelism no layer reads --reset-attention-mask; pack the documents")
        _warn("mixers do not read --reset-attention-mask, and carry state between documents that are not packed")
    return whole


def _warn(message: str) -> None:
    warnings.warn(message, PatchWarning, stacklevel=2)


def _check_one_megatron() -> None:
    """A script that puts its checkout on `sys.path` does so after the patches have imported another Megatron."""
    if (training := getattr(sys.modules.get("megatron.training"), "__file__", None)) is None:
        return
    own, used = Path(training).parents[1] / "core", Path(str(sys.modules["megatron.core"].__file__)).parent
    if own.is_dir() and not own.samefile(used):
        raise ValueError(f"the script's Megatron is {own}, but {used} was imported; put {own.parents[1]} on PYTHONPATH")
