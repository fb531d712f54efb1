"""Lets the graft's stand-ins serve where Megatron's own code, and not a spec, names Transformer Engine's modules."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

from ssm_megatron.mcore.graft.stand_ins import EngineNorm, NormColumnParallelLinear, WholeLinear
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.settings.graft import GraftSettings
from ssm_megatron_patches.declaration import Patch


def patches(settings: GraftSettings) -> list[Patch]:
    specs = {
        "models.gpt.experimental_attention_variant_module_specs:TESpecProvider": TESpecProvider,
        "models.gpt.gpt_layer_specs:TESpecProvider": TESpecProvider,
        "extensions.transformer_engine_spec_provider:is_te_min_version": lambda version: True,
    }
    experts = {
        "transformer.moe.moe_layer:HAVE_TE": True,  # only an assertion reads it
        "transformer.moe.moe_layer:TELinear": WholeLinear,
        "transformer.moe.moe_layer:TENorm": functools.partial(
            EngineNorm, options=StackOptions(settings.selection, None, 0, False)
        ),
    }
    attention = {
        "transformer.multi_latent_attention:HAVE_TE": False,  # the older version takes its mocks for the package
        "transformer.multi_latent_attention:QuantizedTensor": (),  # the newer one gives None to `isinstance`
    }
    prediction = {"transformer.multi_token_prediction:is_inference_column_parallel_linear": lambda module: False}
    return [
        *_replacing(specs, "GatedDeltaNet's only spec names", only_if="GPT_SPECS_IMPORT_TE", on_import=True),
        *_replacing(experts, "latent experts name"),
        *_replacing(attention, "latent attention names"),
        *_replacing(prediction, "multi-token prediction looks for"),
        Patch(
            "megatron.core.transformer.mla_qk_norm_config:QKNormConfigResolver._is_fused_norm_linear",
            _knowing_the_stand_in,
            "latent attention would put Transformer Engine's fused norm and linear back in the place of the stand-in",
            signature="self, module_spec",
            only_if="LATENT_ATTENTION_PICKS_ITS_NORMS",
        ),
    ]


def _replacing(values: dict[str, Any], subject: str, **options: Any) -> list[Patch]:
    reason = f"{subject} Transformer Engine's modules, for which the graft has stand-ins"
    options |= {"may_be_missing": True, "rebinds": False}
    return [Patch(f"megatron.core.{target}", _giving(value), reason, **options) for target, value in values.items()]


def _giving(value: Any) -> Callable[[Any], Any]:
    return lambda original: value


def _knowing_the_stand_in(is_fused: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    @functools.wraps(is_fused)
    def wrapper(self: Any, module_spec: Any) -> bool:
        return getattr(module_spec, "module", None) is NormColumnParallelLinear or is_fused(self, module_spec)

    return wrapper
