"""Every difference between the versions of megatron-core. Elsewhere no code asks for a version's number."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import megatron.core
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import experts, moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.transformer_block import _get_block_submodules
from packaging.version import Version

from ssm_megatron.pairing import FITTING

# That of the imported code, which may be a checkout's. A checkout appends its commit.
VERSION = Version(Version(megatron.core.__version__).base_version)
TESTED = tuple(FITTING)

if Version("0.18") <= VERSION:
    from megatron.core.models.hybrid.hybrid_block import HybridStack as StockStack
    from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules as StackSubmodules
    from megatron.core.models.hybrid.hybrid_layer_allocation import Symbols
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as stock_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel as StockModel
else:
    from megatron.core.models.mamba import MambaModel as StockModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as stock_stack_spec
    from megatron.core.ssm.mamba_block import MambaStack as StockStack
    from megatron.core.ssm.mamba_block import MambaStackSubmodules as StackSubmodules
    from megatron.core.ssm.mamba_hybrid_layer_allocation import Symbols

__all__ = ["StackSubmodules", "StockModel", "StockStack", "stock_stack_spec"]

STACK_IGNORES_RECOMPUTE = Version("0.18") > VERSION
# The stock mixer's names for parameters whose checkpoint keys are the ones on the left.
MAMBA_PARAMETER_NAMES = (
    {"conv1d.weight": "conv1d_weight", "conv1d.bias": "conv1d_bias"} if Version("0.19") <= VERSION else {}
)
STOCK_LETTERS = {symbol for symbol in vars(Symbols).values() if isinstance(symbol, str) and len(symbol) == 1}
DELTA_VARIANTS = ("gated_delta_net", "gdn")  # as `experimental_attention_variant`
DELTA_LACKS_CP = Version("0.17") > VERSION
PATTERN_ARGUMENTS = ("hybrid_override_pattern", "hybrid_layer_pattern")
_STACK_TAKES_FINAL_NORM = "final_norm" in {field.name for field in dataclasses.fields(StackSubmodules)}
_LAYERS_HAVE_CONFIGS = Version("0.21") <= VERSION

# A patch that only some versions need names one of these as its `only_if`.
MIXER_IMPORTS_DECODE_KERNELS = Version("0.17") > VERSION
GPT_SPECS_IMPORT_TE = Version("0.17") > VERSION
HAS_FUNCTION_FOR_PACKED_BATCHES = Version("0.18") > VERSION
OPTIMIZER_SHIFTS_BUCKETS = Version("0.20") > VERSION
MAKES_CUDA_DEVICES = Version("0.20") <= VERSION
ARGUMENTS_CHECK_LETTERS = Version("0.21") <= VERSION
HAS_MODULE_FOR_CONVOLUTION = Version("0.21") <= VERSION
LATENT_ATTENTION_PICKS_ITS_NORMS = Version("0.21") <= VERSION
SHARDS_PACKED_BATCHES_WITH_TEX = Version("0.21") <= VERSION


def init_stack(
    init: Callable[..., None], stack: Any, config: TransformerConfig, submodules: Any, *more: Any, **arguments: Any
) -> None:
    """Calls the stock constructor. One that hard-codes Transformer Engine's final norm gets `submodules.final_norm`."""
    if _STACK_TAKES_FINAL_NORM or not arguments.get("post_layer_norm", True):
        init(stack, config, submodules, *more, **arguments)
        return
    init(stack, config, submodules, *more, **(arguments | {"post_layer_norm": False}))
    stack.post_layer_norm = True
    if stack.post_process:
        sizes = {"hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        stack.final_norm = build_module(submodules.final_norm, config=config, **sizes)


def names_layers(stack_arguments: dict[str, Any]) -> bool:
    """Whether the model was given a pattern or ratios, from what it passes to its stack."""
    ratios = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
    return any(map(stack_arguments.get, (*PATTERN_ARGUMENTS, *ratios, "layer_type_list", "layer_config_list")))


def all_mixers(config: TransformerConfig, stage: range) -> dict[str, Any]:
    """The arguments that make a stack build its `mamba_layer` for each of these layers. An older one asks for them."""
    if Version("0.17") > VERSION:
        return {}
    offset = {"pp_layer_offset": stage.start}
    if not _LAYERS_HAVE_CONFIGS:
        return offset | {"layer_type_list": ["M"] * len(stage)}
    from megatron.core.ssm.mamba_layer_config import MambaLayerConfig

    return offset | {"layer_config_list": [MambaLayerConfig.from_config(config) for _ in stage]}


def transformer_layer_arguments(pp_layer_offset: int = 0, **arguments: Any) -> dict[str, Any]:
    """From those that a stack gives a Mamba layer, whose `layer_number` already counts the offset."""
    arguments.pop("residual_in_fp32", None)  # the older stack passes it, always off
    return arguments


def mlp_spec(submodules: MLPSubmodules) -> Any:
    if hasattr(MLP, "as_mlp_submodule"):
        return partial(MLP.as_mlp_submodule, submodules=submodules)
    return ModuleSpec(module=MLP, submodules=submodules)


def submodules_of(spec: Any) -> Any:
    return spec.keywords["submodules"] if isinstance(spec, partial) else spec.submodules


def linear_arguments(pg_collection: Any, name: str | None) -> dict[str, Any]:
    """What a parallel linear takes beyond its sizes, initialisation and configuration."""
    extra = {"pg_collection": pg_collection, "name": name} if Version("0.21") <= VERSION else {}
    return {"tp_group": pg_collection.tp, **extra}


def gradients_for_norm(optimizer: Any) -> list[Any]:
    """This rank's gradient shards, without those of which another rank counts a copy."""
    return (getattr(optimizer, "get_grads_for_grad_norm", None) or optimizer.get_main_grads_for_grad_norm)()


def forget_router_losses() -> None:
    """Megatron keeps their scale and their log in globals, with the device and depth of the first model that ran."""
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        moe_utils.get_moe_metrics_tracker().metrics.clear()
    else:
        moe_utils.get_moe_layer_wise_logging_tracker().clear()


def stack_layouts(config: TransformerConfig) -> tuple[str, str]:
    """The context layouts in which the stock stack hands tokens to mixers, and to attention."""
    return getattr(config, "linear_cp_layout", "zigzag"), getattr(config, "attention_cp_layout", "zigzag")


def stock_kernel_choices(config: TransformerConfig, submodules: Any) -> dict[str, Any]:
    """The settings in use that only make sense for the stock mixer's kernels."""
    states, kernels = getattr(config, "mamba_training_ssm_states_dtype", None), "mamba_kernel_backend"
    chosen = {
        "mamba_training_ssm_states_dtype": states if states is not None and states.itemsize < 4 else None,
        kernels: None if getattr(config, kernels, "triton") == "triton" else getattr(config, kernels),
        "split_conv1d_scan": getattr(submodules, "split_conv1d_scan", None),
    }
    return {name: value for name, value in chosen.items() if value is not None}


def stock_delta_kernel_choices(config: TransformerConfig) -> dict[str, Any]:
    """The same for GatedDeltaNet. Its deterministic mode asks for the torch kernels, and ours need no such choice."""
    usual = {
        "gdn_kernel_backend": ("fla", "torch") if config.deterministic_mode else ("fla",),
        "gdn_pre_gated_delta_rule_fusion": (False,),
        "gdn_gated_output_norm_fusion": (False,),
        "gdn_conv_pad_alignment": (None,),
    }
    return {name: vars(config)[name] for name in usual if vars(config).get(name, usual[name][0]) not in usual[name]}


def past_delta_limits(config: TransformerConfig) -> dict[str, Any]:
    """Values under which a configuration's checks skip the limits that GatedDeltaNet puts on the parallel sizes."""
    if DELTA_LACKS_CP:  # these checks are all that reads the variant there
        return {"experimental_attention_variant": None}
    ranks = config.tensor_model_parallel_size * config.context_parallel_size
    heads = {name: getattr(config, name) for name in ("linear_num_key_heads", "linear_num_value_heads")}
    return {name: count and count * ranks for name, count in heads.items()}


def needs_absent_grouped_gemm(module: Any) -> bool:
    """Without Transformer Engine, the older stock spec falls back to experts that need another compiled package."""
    return (
        hasattr(experts, "GroupedMLP") and module is experts.GroupedMLP and not experts.gg.grouped_gemm_is_available()
    )


def block_submodules(config: TransformerConfig, spec: Any, model_arguments: dict[str, Any]) -> Any:
    """A GPT model's spec with a slot for each of this stage's layers and for the final norm."""
    groups = model_arguments.get("pg_collection")
    return _get_block_submodules(config, spec, model_arguments.get("vp_stage"), groups and groups.pp.rank())
