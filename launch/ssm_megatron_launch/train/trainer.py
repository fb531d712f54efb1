"""One rank's model, optimizer and schedule. All three are Megatron's own."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.mcore import update_router_biases
from ssm_megatron_launch.data.batches import micro_batches
from ssm_megatron_launch.job.model import model_of, transformer_config
from ssm_megatron_launch.job.switches import choose_switches
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.train.forward import forward_step
from ssm_megatron_launch.train.optimizer import LEAST_LOSS_SCALE, optimizer_of
from ssm_megatron_launch.train.overlap import prepare_overlapped_gather, start_userbuffers
from ssm_megatron_launch.train.pipeline import schedule_arguments
from ssm_megatron_launch.train.schedule import scheduler_of
from ssm_megatron_launch.train.update import Update


class Trainer:
    """Megatron's process groups must exist, and the patches be applied."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.device = recipe, platforms.current().local_device()
        self.skipped_steps = 0  # in a row, apart from fp16's search for its loss scale
        training = recipe.training
        self._seed(0)
        self.switches = choose_switches(recipe)
        self.config = config = transformer_config(recipe, self.switches.on)
        if config.tp_comm_overlap:
            tokens = training.micro_batch_size * recipe.data.sequence_length // recipe.parallel.context
            start_userbuffers(config, tokens)
        self.module = model_of(recipe, config, switches=self.switches.on).to(self.device)
        self._gathers_late = "overlap_gather" in self.switches.on
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=True,
            use_distributed_optimizer=True,
            overlap_param_gather=self._gathers_late,
        )
        module = self.module if training.precision == "fp32" else Float16Module(config, self.module)
        self.model = DistributedDataParallel(config, ddp_config, module)
        if self._gathers_late:
            prepare_overlapped_gather(
                self.model, [*self.module.decoder.layers, *getattr(self.module, "prediction", ())]
            )

        self.optimizer, self.muon = optimizer_of([self.model], training)
        self.set_warmup(training.warmup)
        config.grad_scale_func = self.optimizer.scale_loss
        config.finalize_model_grads_func = finalize_model_grads
        config.no_sync_func = self.model.no_sync

    def set_warmup(self, steps: int) -> None:
        self.scheduler = scheduler_of(self.optimizer, self.recipe.training, steps)

    def step(self, step: int, dataset: Any) -> dict[str, Any]:
        """Step `step`, counted from 1. Its samples, rate and dropout follow from that number alone.

        If its loss or gradient is not finite, no rank changes a weight or a moment, and `grad_norm` is None.
        It waits for the device once, to learn that.
        """
        training = self.recipe.training
        self.scheduler.step(step - self.scheduler.num_steps)
        self._seed(step)
        self.model.train()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        first = (step - 1) * training.global_batch_size
        sums = self._loss_sums(dataset, first, training.global_batch_size, forward_only=False)
        update = Update(self.optimizer, self.muon)
        sums = torch.cat([sums, update.squared_norm(self.device).to(sums.dtype)[None]])
        dist.all_reduce(sums)  # over all ranks, so that they decide alike
        sums = torch.cat([sums, self.optimizer.get_loss_scale().to(sums.dtype)])
        total, tokens, further_total, further_tokens, squared_norm, scale = sums.tolist()
        is_finite, can_scale_down = math.isfinite(total + further_total), scale > LEAST_LOSS_SCALE
        norm = update.apply(squared_norm, scale, training.clip_norm) if is_finite else None
        update_router_biases(self.module, skipped=norm is None)
        if norm is not None:
            self.skipped_steps = 0
        elif not (can_scale_down and is_finite):
            self.skipped_steps += 1
        figures = {"loss": total / tokens, "grad_norm": norm, "lr": self.scheduler.get_lr({})}
        if self.recipe.model.prediction:
            figures["prediction_loss"] = further_total / further_tokens if further_tokens else None
        return figures

    @torch.no_grad()
    def validate(self, dataset: Any) -> float:
        self.model.eval()
        sums = self._loss_sums(dataset, 0, len(dataset), forward_only=True)
        dist.all_reduce(sums)
        return float(sums[0] / sums[1])

    def gather_weights(self) -> None:
        """A collective. With `overlap_gather`, the other ranks' updates otherwise come in the next forward pass."""
        if self._gathers_late:
            self.model.start_param_sync(force_sync=True)

    def _loss_sums(self, dataset: Any, first: int, samples: int, forward_only: bool) -> Tensor:
        """This rank's sum of token losses and its count of tokens, and then those of prediction, on the device."""
        recipe = self.recipe
        rows, length = recipe.training.micro_batch_size, recipe.data.sequence_length
        count = -(-samples // (rows * recipe.parallel.data))
        sums = get_forward_backward_func()(
            forward_step_func=functools.partial(forward_step, recipe),
            model=self.model,
            num_microbatches=count,
            seq_length=rows * length if recipe.data.pack else length,
            micro_batch_size=1 if recipe.data.pack else rows,
            forward_only=forward_only,
            **schedule_arguments(self.config, micro_batches(recipe, dataset, first, count, self.device)),
        )
        # Only the last stage has losses, and its tensor-parallel ranks count equally in both sums.
        return torch.stack([torch.zeros(4, device=self.device), *sums]).to(platforms.current().widest_float).sum(0)

    def _seed(self, step: int) -> None:
        """Ranks that hold the same tokens must drop the same values, and all others different ones."""
        coordinates = [parallel_state.get_data_parallel_rank(with_context_parallel=True)]
        coordinates.append(parallel_state.get_pipeline_model_parallel_rank())
        coordinates.append(parallel_state.get_tensor_model_parallel_rank() if self.recipe.parallel.sequence else 0)
        seed = np.random.SeedSequence([self.recipe.training.seed, step, *coordinates]).generate_state(1)
        tensor_parallel.model_parallel_cuda_manual_seed(int(seed[0]))
