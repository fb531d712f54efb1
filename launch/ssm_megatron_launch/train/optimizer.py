"""Builds Megatron's chain of distributed optimizers from a recipe, and Muon if it asks for that."""

from typing import Any

from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer, get_standard_config_overrides

from ssm_megatron.mcore.muon import ShardedMuon
from ssm_megatron_launch.checkpointing.consensus import union_over_ranks
from ssm_megatron_launch.recipes.sections.training import Training
from ssm_megatron_patches.groups import unite_parameter_groups

LEAST_LOSS_SCALE = 1.0


def optimizer_of(chunks: list[Any], training: Training) -> tuple[Any, ShardedMuon | None]:
    """`chunks` are this rank's parts of the model, each in Megatron's DDP."""
    model = chunks[0].config
    config = OptimizerConfig(
        lr=training.lr,
        min_lr=training.lr * training.final_lr_fraction,
        weight_decay=training.weight_decay,
        adam_beta1=training.adam_betas[0],
        adam_beta2=training.adam_betas[1],
        adam_eps=training.adam_eps,
        clip_grad=training.clip_norm,
        fp16=model.fp16,
        bf16=model.bf16,
        params_dtype=model.params_dtype,
        initial_loss_scale=2**16,
        min_loss_scale=LEAST_LOSS_SCALE,
        use_distributed_optimizer=True,
        overlap_param_gather=chunks[0].ddp_config.overlap_param_gather,
    )
    overrides = get_standard_config_overrides(config)
    overrides[ParamKey(attr="_no_weight_decay")] = {"wd_mult": 0.0}
    with unite_parameter_groups(union_over_ranks):
        chain = get_megatron_optimizer(config, chunks, overrides, use_gloo_process_groups=False)
    if training.optimizer == "muon":
        return chain, ShardedMuon(chain, chunks, training.muon_momentum, training.muon_lr_multiplier)
    return chain, None
