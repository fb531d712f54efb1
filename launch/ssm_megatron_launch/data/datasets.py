"""Megatron's datasets over a recipe's corpora. Their order does not depend on the layout."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split
from torch.utils.data import ConcatDataset, Subset

from ssm_megatron_launch.data.cache import Part
from ssm_megatron_launch.data.corpus import Corpus
from ssm_megatron_launch.data.indexed import MappedTokens
from ssm_megatron_launch.data.mapping import without_descriptor
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import vocab_size

_SEED_STRIDE = 0x9E3779B9  # far from the seeds that people try next


class _Continued(ConcatDataset[Any]):
    """One corpus's orders end to end, with what Megatron's blend asks of a dataset."""

    def __init__(self, orders: list[GPTDataset]) -> None:
        super().__init__(orders)
        self.index_split, self.unique_identifiers = Split.train, [order.unique_identifiers for order in orders]


def build_datasets(
    recipe: Recipe, corpora: Sequence[Corpus], index_folder: Path, planned_steps: Sequence[int] = ()
) -> tuple[Any, Any]:
    """The training samples of the whole run, and the validation samples or None.

    `planned_steps` are the lengths, rising, that the run has been given. Each keeps the order that those before it
    fixed. Rank 0 writes the sample index and the others read it, so it must finish before another starts.
    """
    config = GPTDatasetConfig(
        random_seed=recipe.training.seed,
        sequence_length=recipe.data.sequence_length,
        blend_per_split=[([corpus.train.prefix for corpus in corpora], None), None, None],
        path_to_cache=str(index_folder),
        tokenizer=recipe.data.load_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        drop_last_partial_validation_sequence=False,
    )

    tokens_of = functools.cache(functools.partial(MappedTokens, vocab_size=vocab_size(recipe)))

    def samples(part: Part, count: int | None, split: Split, order: int = 0) -> GPTDataset:
        indices = np.arange(part.sequences.start, part.sequences.stop, dtype=np.int32)
        seeded = dataclasses.replace(config, random_seed=(config.random_seed + order * _SEED_STRIDE) % 2**32)
        dataset = GPTDataset(tokens_of(part.prefix), part.prefix, indices, count, split, seeded)
        for name in ("document_index", "sample_index", "shuffle_index"):
            setattr(dataset, name, without_descriptor(getattr(dataset, name)))
        # Megatron would reuse the first sample's loss mask for all, even if that sample is the padded one.
        dataset.masks_and_position_ids_are_cacheable = False
        return dataset

    def continued(part: Part, counts: Sequence[int]) -> _Continued:
        """Megatron shuffles all of an order's epochs together, so a longer run adds an order and changes none."""
        orders: list[GPTDataset] = []
        for count in counts:
            if (missing := count - sum(map(len, orders))) > 0:
                orders.append(samples(part, missing, Split.train, len(orders)))
        return _Continued(orders)

    totals = [steps * recipe.training.global_batch_size for steps in planned_steps or [recipe.training.steps]]
    weights = [float(corpus.weight or corpus.train.tokens) for corpus in corpora]
    if len(corpora) == 1:
        train = continued(corpora[0].train, totals)
    else:
        # A blend may draw a few samples more from a corpus than its exact share.
        counts = [[math.ceil(total * weight / sum(weights)) + len(corpora) for total in totals] for weight in weights]
        parts = [continued(corpus.train, own) for corpus, own in zip(corpora, counts, strict=True)]
        train = BlendedDataset(parts, weights, totals[-1], config)

    held_out = [samples(corpus.validation, None, Split.valid) for corpus in corpora if corpus.validation]
    if not held_out:
        return train, None
    validation: ConcatDataset[Any] = ConcatDataset(held_out)
    count = min(len(validation), recipe.training.validation_samples or len(validation))
    return train, Subset(validation, [index * len(validation) // count for index in range(count)])
