"""The forward step that Megatron's schedules call for each micro-batch, and its loss."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from ssm_megatron_launch.data.batches import MicroBatch
from ssm_megatron_launch.recipes import Recipe


def forward_step(recipe: Recipe, batches: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The loss comes with four sums: of the token losses and of the tokens, and then those of prediction."""
    batch, packing = next(batches), None
    if batch.cu_seqlens is not None:
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=batch.cu_seqlens, cu_seqlens_kv=batch.cu_seqlens)

    options = {"labels": batch.labels, "packed_seq_params": packing, "padding_mask": batch.is_padding}
    if recipe.model.prediction and model.training:  # validation scores only the next token
        options["further_labels"] = batch.further_labels
    return model(batch.tokens, None, None, **options), functools.partial(_loss, recipe, batch, model.training)


def _loss(recipe: Recipe, batch: MicroBatch, is_training: bool, losses: Tensor) -> tuple[Tensor, Tensor]:
    """Every training micro-batch has the same number of tokens, however unevenly its ranks hold them.

    Prediction's losses are divided by that number too. Their own count would depend on how samples are batched.
    """
    prediction, tokens = recipe.model.prediction, recipe.training.micro_batch_size * recipe.data.sequence_length
    if prediction is None or not is_training:
        total = (losses * batch.scored).sum()
        return total / tokens, F.pad(torch.stack([total.detach(), batch.scored.sum()]), (0, 2))
    assert batch.further_scored is not None
    total, further = (losses[0] * batch.scored).sum(), (losses[1:] * batch.further_scored).sum()
    sums = torch.stack([total, batch.scored.sum(), further, batch.further_scored.sum()]).detach()
    return (total + prediction.loss_weight / prediction.depth * further) / tokens, sums
