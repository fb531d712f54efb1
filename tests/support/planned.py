"""What real ranks hold and send, measured without the planner's own meter."""

from collections import Counter

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron.mcore import loss
from ssm_megatron.ops.backends.torch import blocks
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.train.trainer import Trainer
from support.allocations import peak_bytes, profiling


class _Samples:
    """Random tokens, without a document's end."""

    def __init__(self, recipe):
        self.length, self.count = recipe.data.sequence_length, 2 * recipe.training.global_batch_size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = torch.randint(255, (self.length + 1,), generator=torch.Generator().manual_seed(index))
        return {"tokens": tokens[:-1], "labels": tokens[1:], "loss_mask": torch.ones(self.length)}


class _Wire(TorchDispatchMode):
    """Adds up the bytes that go to other ranks, by the name of the group."""

    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator._opname
        if operator.namespace == "c10d" and not name.startswith("recv"):
            group = next(dist.ProcessGroup.unbox(a) for a in arguments if isinstance(a, torch.ScriptObject))
            others = 1 - 1 / group.size()
            if name == "alltoall_base_":
                pieces = arguments[1].split(arguments[4]) if arguments[4] else arguments[1].chunk(group.size())
                size = sum(piece.nbytes for rank, piece in enumerate(pieces) if rank != group.rank())
            else:
                whole, share = {
                    "send": (0, 1),
                    "allreduce_": (0, 2 * others),
                    "allreduce_coalesced_": (0, 2 * others),
                    "allgather_": (0, others),
                    "_allgather_base_": (0, others),
                    "allgather_into_tensor_coalesced_": (0, others),
                    "reduce_scatter_": (1, others),
                    "_reduce_scatter_base_": (1, others),
                    "reduce_scatter_tensor_coalesced_": (1, others),
                }[name]
                size = share * sum(tensor.nbytes for tensor in torch.utils._pytree.tree_leaves(arguments[whole]))
            self.sent["PIPELINE" if name == "send" else group.group_desc] += round(size)
        return operator(*arguments, **options or {})


def real_step(recipe):
    """This rank's stage, its parameters, and what it sends in a step."""
    with megatron_groups(recipe):
        trainer = Trainer(recipe)
        with _Wire() as wire:
            trainer.step(1, _Samples(recipe))
        parameters = sum(parameter.numel() for parameter in trainer.module.parameters())
        return parallel_state.get_pipeline_model_parallel_rank(), parameters, wire.sent


def real_memory(recipe, in_cpu_blocks=False):
    """This rank's stage, and the most that torch's allocator holds from the model's creation through two steps.

    `plan` is for accelerators, so by default the torch backend and the loss take their sizes of block and piece.
    """
    if not in_cpu_blocks:
        blocks._SIZED_FOR_A_CACHE.clear()
        loss.PIECE_LOGITS["host"] = loss.PIECE_LOGITS["accelerator"]
    with megatron_groups(recipe):
        with profiling() as profiler:
            trainer = Trainer(recipe)
            for group in trainer.optimizer.param_groups:
                group["fused"] = True  # as on a GPU
            for step in (1, 2):
                trainer.step(step, _Samples(recipe))
        return parallel_state.get_pipeline_model_parallel_rank(), peak_bytes(profiler)
