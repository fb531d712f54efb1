"""Stock Megatron models, for tests that run on ranks."""

import copy
import dataclasses

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.mamba import MambaModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import ModuleSpec

import ssm_megatron_patches as patches
from ssm_megatron.mcore import versions


def start(tp=1, cp=1):
    patches.apply(graft=False)
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def config_of(layers, kind=TransformerConfig, **options):
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "mamba_state_dim": 6, "mamba_head_dim": 8}
    plain = {"normalization": "RMSNorm", "add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    layout = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
    }
    return kind(num_layers=layers, **(sizes | plain | layout | {"mamba_num_groups": 4} | options))


def model_of(pattern, spec=versions.stock_stack_spec, model_options=None, **options):
    config = config_of(len(pattern), **options)
    return MambaModel(config, spec, 256, 48, hybrid_override_pattern=pattern, **(model_options or {}))


def spec_with(mixer_params):
    spec = copy.copy(versions.stock_stack_spec.submodules.mamba_layer)
    mixer = dataclasses.replace(spec.submodules.mixer, params=mixer_params)
    spec.submodules = dataclasses.replace(spec.submodules, mixer=mixer)
    return ModuleSpec(versions.StockStack, submodules=versions.StackSubmodules(mamba_layer=spec))


@torch.no_grad()
def randomize(model, seed=0):
    """Slow decay. Ranks that share a parameter give it one value."""
    for index, (name, parameter) in enumerate(model.named_parameters()):
        rank = parallel_state.get_tensor_model_parallel_rank() * getattr(parameter, "tensor_model_parallel", False)
        values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed + 1000 * rank + index))
        parameter.copy_(values * 0.3 - 2 * name.endswith(("A_log", "dt_bias")))


def check_optimizer_state_moves(writer, reader, folder, form="dp_reshardable"):
    """One bfloat16 model takes a step, and the other loads its optimizer's state. The default `form` is Megatron's."""
    metadata, states = {"dp_cp_group": dist.group.WORLD, "distrib_optim_sharding_type": form}, []
    for model in (writer, reader):
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        wrapped = DistributedDataParallel(model.config, ddp_config, Float16Module(model.config, model))
        settings = OptimizerConfig(lr=0.01, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
        optimizer = get_megatron_optimizer(settings, [wrapped])
        if model is writer:
            tokens = torch.arange(48)[None]
            wrapped(tokens, None, None, labels=tokens).mean().backward()
            wrapped.finish_grad_sync()
            optimizer.step()
        state = optimizer.sharded_state_dict(model.sharded_state_dict(), model is reader, metadata=metadata)
        if model is writer:
            folder.mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(state, folder)
        else:
            optimizer.load_state_dict(dist_checkpointing.load(state, folder))
        (inner,) = optimizer.chained_optimizers
        found = {name: inner._get_main_param_and_optimizer_states(p) for name, p in model.named_parameters()}
        states.append(
            {(name, key): own[key] for name, own in found.items() for key in ("param", "exp_avg", "exp_avg_sq")}
        )
    assert all(values.any() for values in states[0].values())
    torch.testing.assert_close(*states, rtol=0, atol=0)
