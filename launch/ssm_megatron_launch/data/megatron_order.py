"""Megatron's datasets over a recipe's corpora. They shuffle documents and then samples, and keep both in an index."""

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
from torch.utils.data import ConcatDataset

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


class MegatronOrder:
    """`planned_steps` are lengths of the run, rising. Each keeps the order that those before it fixed."""

    def __init__(self, recipe: Recipe, corpora: Sequence[Corpus], folder: Path, planned_steps: Sequence[int]) -> None:
        self._config = GPTDatasetConfig(
            random_seed=recipe.training.seed,
            sequence_length=recipe.data.sequence_length,
            blend_per_split=[([corpus.train.prefix for corpus in corpora], None), None, None],
            path_to_cache=str(folder),
            tokenizer=recipe.data.load_tokenizer(),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
            drop_last_partial_validation_sequence=False,
        )
        self._tokens_of = functools.cache(functools.partial(MappedTokens, vocab_size=vocab_size(recipe)))
        totals = [steps * recipe.training.global_batch_size for steps in planned_steps]
        weights, self.count = [corpus.share for corpus in corpora], totals[-1]
        if len(corpora) == 1:
            self.sources = [self._continued(corpora[0].train, totals)]
            self.blended: Any = self.sources[0]
            return
        whole, spare = sum(weights), len(corpora)  # a blend may draw a few more from a corpus than its exact share
        self.sources = [
            self._continued(corpus.train, [math.ceil(total * corpus.share / whole) + spare for total in totals])
            for corpus in corpora
        ]
        self.blended = BlendedDataset(self.sources, weights, self.count, self._config)

    @functools.cached_property
    def drawn(self) -> list[int]:
        """How many of the `count` samples each source gives."""
        if len(self.sources) == 1:
            return [self.count]
        return np.bincount(self.blended.dataset_index, minlength=len(self.sources)).tolist()

    def held_out(self, parts: Sequence[Part]) -> ConcatDataset[Any]:
        return ConcatDataset([self._samples(part, None, Split.valid) for part in parts])

    def _continued(self, part: Part, counts: Sequence[int]) -> _Continued:
        """Megatron shuffles all of an order's epochs together, so a longer run adds an order and changes none."""
        orders: list[GPTDataset] = []
        for count in counts:
            if (missing := count - sum(map(len, orders))) > 0:
                orders.append(self._samples(part, missing, Split.train, len(orders)))
        return _Continued(orders)

    def _samples(self, part: Part, count: int | None, split: Split, order: int = 0) -> GPTDataset:
        indices = np.arange(part.sequences.start, part.sequences.stop, dtype=np.int32)
        seed = (self._config.random_seed + order * _SEED_STRIDE) % 2**32
        config = dataclasses.replace(self._config, random_seed=seed)
        dataset = GPTDataset(self._tokens_of(part.prefix), part.prefix, indices, count, split, config)
        for name in ("document_index", "sample_index", "shuffle_index"):
            setattr(dataset, name, without_descriptor(getattr(dataset, name)))
        # Megatron would reuse the first sample's loss mask for all, even if that sample is the padded one.
        dataset.masks_and_position_ids_are_cacheable = False
        return dataset
