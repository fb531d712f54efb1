"""A small pretraining script of the kind that teams have: it knows megatron-core, and nothing of ssm_megatron.

Its flags are Megatron-LM's. It trains on the bytes of a text file. docs/grafting.md has the commands.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variant_specs
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mamba import MambaModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import import_module
from megatron.core.utils import get_batch_on_this_cp_rank
from torch import Tensor

CONFIG_FLAGS = {
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "mamba_state_dim": 8,
    "mamba_head_dim": 16,
    "mamba_num_groups": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "tensor_model_parallel_size": 1,
    "context_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name, default in (CONFIG_FLAGS | {"seq_length": 48, "micro_batch_size": 2, "train_iters": 6}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    for switch in ("--gpt", "--bf16", "--swiglu", "--sequence-parallel"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--spec", nargs=2, default=["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"])
    parser.add_argument("--hybrid-override-pattern", default="M*M-")
    parser.add_argument("--experimental-attention-variant", choices=["gated_delta_net"])
    parser.add_argument("--linear-attention-freq", type=int)
    parser.add_argument("--position-embedding-type", choices=["none", "rope"], default="none")
    parser.add_argument("--recompute-method", choices=["uniform", "block"])
    parser.add_argument("--data-path", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--dist-ckpt-optim-format", default="fully_reshardable")
    parser.add_argument("--save")
    parser.add_argument("--load")
    return parser.parse_args()


def model_provider(args: argparse.Namespace) -> torch.nn.Module:
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    recompute = {"recompute_granularity": "full", "recompute_method": args.recompute_method, "recompute_num_layers": 1}
    config = TransformerConfig(
        **{name: getattr(args, name) for name in CONFIG_FLAGS},
        **(recompute if args.recompute_method else {}),
        experimental_attention_variant=args.experimental_attention_variant,
        linear_attention_freq=args.linear_attention_freq,
        activation_func=F.silu if args.swiglu else F.gelu,
        gated_linear_unit=args.swiglu,
        normalization="RMSNorm",
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        sequence_parallel=args.sequence_parallel,
        use_cpu_initialization=True,  # Megatron then draws the same weights at any tensor-parallel size
        bf16=args.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
    )
    options = {
        "vocab_size": 256,
        "max_sequence_length": args.seq_length,
        "position_embedding_type": args.position_embedding_type,
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    if args.experimental_attention_variant:
        spec = variant_specs.get_transformer_block_with_experimental_attention_variant_spec(config)
        return GPTModel(config, spec, **options)
    if args.gpt:
        return GPTModel(config, get_gpt_layer_local_spec(normalization="RMSNorm"), **options)
    return MambaModel(config, import_module(args.spec), hybrid_override_pattern=args.hybrid_override_pattern, **options)


def batches(args: argparse.Namespace, iteration: int) -> Iterator[dict[str, Tensor]]:
    text = torch.tensor(list(args.data_path.read_bytes()))
    generator = torch.Generator().manual_seed(iteration * 1000 + parallel_state.get_data_parallel_rank())
    starts = torch.randint(len(text) - args.seq_length, (args.micro_batch_size, 1), generator=generator)
    rows = text[starts + torch.arange(args.seq_length + 1)].cuda()
    batch = {"tokens": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}
    options = {"dynamic_cp": False} if hasattr(parallel_state, "get_dynamic_data_context_parallel_groups") else {}
    yield get_batch_on_this_cp_rank(batch, cp_group=parallel_state.get_context_parallel_group(), **options)


def loss_func(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return losses.sum(), torch.tensor(losses.numel(), device=losses.device), losses.mean().detach()


def forward_step(data: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Any]:
    batch = next(data)
    return model(batch["tokens"], None, None, labels=batch["labels"]), loss_func


def main() -> None:
    args = parse_args()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
    )
    torch.manual_seed(1234)
    model_parallel_cuda_manual_seed(1234)

    module = model_provider(args).cuda()
    config = module.config
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, Float16Module(config, module) if args.bf16 else module)
    settings = OptimizerConfig(
        lr=3e-3, bf16=args.bf16, params_dtype=config.params_dtype, use_distributed_optimizer=True
    )
    optimizer = get_megatron_optimizer(settings, [model])

    def sharded_state(is_loading: bool) -> dict[str, Any]:
        metadata = {
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
            "distrib_optim_sharding_type": args.dist_ckpt_optim_format,
        }
        state = {"model": module.sharded_state_dict(metadata=metadata)}
        return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    done = 0
    if args.load:
        state = dist_checkpointing.load(sharded_state(is_loading=True), args.load)
        module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["iteration"]

    run_step = partial(
        get_forward_backward_func(),
        forward_step_func=forward_step,
        model=model,
        num_microbatches=1,
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size,
    )
    for iteration in range(done + 1, args.train_iters + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = run_step(data_iterator=batches(args, iteration))
        _, norm, _ = optimizer.step()
        if losses:
            dist.all_reduce(losses[0], group=(group := parallel_state.get_data_parallel_group(True)))
            if dist.get_rank() == dist.get_world_size() - 1:
                print(f"iteration {iteration} | lm loss: {losses[0] / group.size():.6f} | grad norm: {float(norm):.6f}")

    if args.save:
        os.makedirs(args.save, exist_ok=True)
        dist_checkpointing.save(sharded_state(is_loading=False) | {"iteration": args.train_iters}, args.save)


if __name__ == "__main__":
    main()
