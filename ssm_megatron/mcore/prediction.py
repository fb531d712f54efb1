"""Multi-token prediction: further layers after the last, which learn the tokens beyond the next.

Depth d computes h_d = norm(layers(join([norm(embedding of token t+d); norm(h_(d-1))]))), and the model's own output
layer scores token t+d+1 from it. h_0 is the output of the model's final norm.

Nothing is shifted here. The caller shifts the labels while it still has whole documents, before it cuts them for
context parallelism, so the shifts need no communication and are the same in every layout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn

from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions, read_boundaries_once
from ssm_megatron.mcore.output import ScoringModel
from ssm_megatron.mcore.replicated import ReplicatedLinear
from ssm_megatron.mcore.stack import own_padding_mask, recompute
from ssm_megatron.mixers.undrawn import building

_EMBEDDING = "embedding.word_embeddings.weight"


class PredictingModel(ScoringModel):
    """The last pipeline stage holds the depths, and a copy of the embedding if it is not also the first stage.

    `depths` has the specs of each one's layers.
    """

    def __init__(
        self,
        config: TransformerConfig,
        *arguments: Any,
        depths: Sequence[Sequence[ModuleSpec]],
        options: StackOptions,
        **keywords: Any,
    ) -> None:
        config.mtp_num_layers = None  # or Megatron would look for layers of its own
        super().__init__(config, *arguments, **keywords)
        if self.post_process and not self.pre_process:
            self._copy_embedding()
        if self.post_process:
            self.prediction = _List()
            for index, specs in enumerate(depths):
                before = config.num_layers + sum(map(len, depths[:index]))
                with building("prediction."):
                    self.prediction.append(Depth(config, specs, before, options, self.pg_collection))
        if config.pipeline_model_parallel_size > 1 and not self.share_embeddings_and_output_weights:
            config.mtp_num_layers = len(depths)  # Megatron then adds the two copies' gradients, as it does tied ones'
            if self.pre_process or self.post_process:
                self.shared_embedding_or_output_weight().shared_embedding = True  # gives each a bucket of its own

    def _copy_embedding(self) -> None:
        sizes = self.vocab_size, self.max_sequence_length
        self.embedding = LanguageModelEmbedding(self.config, *sizes, "none", tp_group=self.pg_collection.tp)
        table = self.embedding.word_embeddings
        if self.share_embeddings_and_output_weights:
            table.weight = self.output_layer.weight
            table.weight.zero_out_wgrad = True  # a fused output layer must not hide the embedding's gradient
        table.weight.shared = True  # the first stage's counts in the gradient's norm

    def shared_embedding_or_output_weight(self) -> Any:
        if hasattr(self, "embedding"):
            return self.embedding.word_embeddings.weight
        return super().shared_embedding_or_output_weight()

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        shards = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self.post_process and not self.pre_process:  # the first stage saves it
            shards[prefix + _EMBEDDING].replica_id = (1, *shards[prefix + _EMBEDDING].replica_id[1:])
        return shards

    def forward(
        self, *arguments: Any, labels: Tensor | None = None, further_labels: Tensor | None = None, **options: Any
    ) -> Tensor:
        """With `labels` [B,L] and `further_labels` [depths,B,L], the last stage returns losses [1+depths,B,L].

        `further_labels[d - 1]` is `labels` d positions later. Where that is past the document's end it must be
        negative, and its loss is 0.
        """
        if further_labels is None and labels is not None and self.training:
            raise ValueError("this model has prediction layers, which cannot train without further_labels")
        if further_labels is None or not self.post_process:
            return super().forward(*arguments, labels=labels, **options)
        if labels is None or further_labels.shape != (len(self.prediction), *labels.shape):
            raise ValueError(
                f"further_labels {list(further_labels.shape)} needs labels=, and their shape for each of the "
                f"{len(self.prediction)} depths"
            )

        hidden = self.last_hidden(*arguments, **options)
        losses = [self.losses(hidden, labels)]
        batch = {name: options.get(name) for name in ("packed_seq_params", "padding_mask")}
        for depth, targets in zip(self.prediction, further_labels, strict=True):
            is_past_end = targets < 0
            hidden = depth(hidden, self.embedding(labels.masked_fill(is_past_end, 0), None), **batch)
            labels = targets.clamp(min=0)
            losses.append(self.losses(hidden, labels).masked_fill(is_past_end, 0))
        return torch.stack(losses)


class Depth(MegatronModule):
    """Its layers are numbered on from the `before` that precede them, which gives each its own initial values."""

    def __init__(
        self, config: TransformerConfig, specs: Sequence[ModuleSpec], before: int, options: StackOptions, groups: Any
    ) -> None:
        super().__init__(config)
        size, self.tp_group = config.hidden_size, groups.tp
        self.embedding_norm, self.hidden_norm = (Norm(config, size, options=options) for _ in range(2))
        self.join = ReplicatedLinear(config, 2 * size, size)
        self.layers = _List(
            build_module(spec, config=config, layer_number=number, pg_collection=groups, pp_layer_offset=0)
            for number, spec in enumerate(specs, before + 1)
        )
        self.final_norm = Norm(config, size, options=options)
        for layer in self.layers if config.recompute_granularity == "full" else ():
            recompute(layer, groups.tp)
        for module in self.modules():
            if isinstance(module, TopKRouter):  # Megatron's log of balancing losses has no row for a further layer
                module.layer_number = None
        read_boundaries_once(self)

    def forward(self, hidden: Tensor, embedded: Tensor, *, packed_seq_params: Any, padding_mask: Any) -> Tensor:
        hidden, _ = self.join(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1))
        if self.config.fp32_residual_connection:
            hidden = hidden.float()
        if padding_mask is not None:
            padding_mask = own_padding_mask(padding_mask, hidden, self.tp_group)
        batch = {"attention_mask": None, "packed_seq_params": packed_seq_params}
        for layer in self.layers:
            if isinstance(layer, TransformerLayer):
                hidden, _ = layer(hidden, padding_mask=padding_mask, **batch)
            else:
                hidden = layer(hidden, **batch)
        return self.final_norm(hidden)


class _List(nn.ModuleList):
    """Megatron would save all that is in a plain list as if every tensor-parallel rank held it whole."""

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        shards: dict[str, Any] = {}
        for name, module in self.named_children():
            shards |= sharded_state_dict_default(module, f"{prefix}{name}.", sharded_offsets, metadata)
        return shards
