"""Plans a grafted stack and checks the result, and makes the spec for Megatron's `--spec` that needs no patch."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.ssm.mamba_mixer import MambaMixer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import nn

from ssm_megatron.errors import SettingsError
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.graft.gated_delta import stock_delta
from ssm_megatron.mcore.graft.mixer import GraftedMixer
from ssm_megatron.mcore.graft.rewrite import Graft
from ssm_megatron.mcore.stack import Stack, StackPlan
from ssm_megatron.settings.graft import DELTA_KIND, STOCK_KIND, GraftSettings, graft_settings

_NEED_NO_PATCH = {"version", "backend", "seed", "packed_context_layout", STOCK_KIND, DELTA_KIND}


@dataclasses.dataclass(frozen=True)
class GraftPlanner:
    """`settings` are the spec's. `graft_for` is where the patches bring in theirs, and the layers that they name."""

    settings: GraftSettings
    graft_for: Callable[[TransformerConfig, GraftSettings], Graft] = Graft.of

    def __call__(self, config: TransformerConfig, submodules: Any, arguments: dict[str, Any]) -> StackPlan:
        graft = self.graft_for(config, self.settings)
        if arguments.get("is_mtp_layer"):  # multi-token prediction numbers its layers anew
            graft = dataclasses.replace(graft, layers={})
        grafted = graft.rewritten(submodules)
        vars(grafted).setdefault("final_norm", graft.rewritten(TENorm))
        return StackPlan(grafted, arguments, functools.partial(check_stack, graft))


def check_stack(graft: Graft, stack: Any) -> None:
    """Refuses a stack that did not take the graft, or whose other layers would misread its layout."""
    for layer in stack.layers:
        named = graft.layers.get(layer.layer_number - 1)
        if named and not any(isinstance(module, GraftedMixer) for module in layer.modules()):
            raise ValueError(
                f"layer {layer.layer_number - 1} cannot become {named}: it has no attention and no stock Mamba mixer"
            )
        for module in (getattr(layer, "mixer", None), getattr(layer, "self_attention", None)):
            _check_left_alone(module, layer, graft)
    if graft.settings.packed_context_layout not in (None, "zigzag_per_document"):
        stack.register_forward_pre_hook(_refuse_packed_rope, with_kwargs=True)


def _check_left_alone(module: nn.Module | None, layer: Any, graft: Graft) -> None:
    if module is None or any(isinstance(m, GraftedMixer | CoreAttention) for m in module.modules()):
        return
    what = f"layer {layer.layer_number - 1} keeps its own {type(module).__name__}"
    if not graft.has_stock_layout and not isinstance(module, IdentityOp):
        raise ValueError(f"{what}, which knows only Megatron's context layouts")
    if isinstance(module, stock_delta()) and versions.DELTA_LACKS_CP and layer.config.context_parallel_size > 1:
        raise ValueError(f"{what}, which has no context parallelism")
    for stock in (MambaMixer, *stock_delta()):
        if isinstance(module, stock):
            message = "%s: only %s itself is replaced, not a subclass"
            logging.getLogger("ssm_megatron").warning(message, what, stock.__name__)


def _refuse_packed_rope(stack: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
    used = all(options.get(name) is not None for name in ("rotary_pos_emb", "packed_seq_params"))
    if used and stack.config.context_parallel_size > 1:  # type: ignore[operator, union-attr]
        raise ValueError("Megatron's RoPE needs packed batches in the zigzag_per_document layout")


def grafted_spec(spec: ModuleSpec | None = None, *, config: str | Path | None = None, **settings: Any) -> ModuleSpec:
    """A stack spec for Megatron's `--spec` or `MambaModel`, which needs no patch on an accelerator.

    `spec` is the one to graft, by default Megatron's own. `settings` are over those of the YAML file `config`.
    """
    spec = spec or versions.stock_stack_spec
    if spec.module is not versions.StockStack:
        raise ValueError(f"a spec of {versions.StockStack.__name__} can be grafted, not one of {spec.module}")
    chosen = graft_settings(*([config] if config else []), settings)
    if patched := sorted(chosen.model_fields_set - _NEED_NO_PATCH):
        raise SettingsError(f"{', '.join(patched)} cannot be set in a spec; use ssm_megatron_patches.apply for that")
    return dataclasses.replace(spec, module=Stack, params=spec.params | {"planner": GraftPlanner(chosen)})
