"""A rank's memory and traffic on each pipeline stage, from the parts of a rehearsal."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ssm_megatron import platforms
from ssm_megatron_launch.planning.meter import Usage, all_reduce_bytes
from ssm_megatron_launch.planning.rehearsal import Part, Rehearsal, Weights, rehearse
from ssm_megatron_launch.recipes import Recipe

_FLOAT32 = 4


class Memory(NamedTuple):
    """Bytes of tensors at a rank's fullest. They add up to `total`."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    scratch: int

    @property
    def total(self) -> int:
        return sum(self)


class Traffic(NamedTuple):
    """Bytes that a rank sends in one step, for each kind of parallelism."""

    tensor: int
    context: int
    pipeline: int
    data: int


class Stage(NamedTuple):
    parameters: int  # on each of its ranks
    memory: Memory
    traffic: Traffic


def micro_batch_count(recipe: Recipe) -> int:
    """Of one replica, in one step."""
    return recipe.training.global_batch_size // (recipe.training.micro_batch_size * recipe.parallel.data)


def estimate(recipe: Recipe, context_ranks: Sequence[int] | None = None) -> list[Stage]:
    """Each stage's fullest and busiest among `context_ranks`.

    By default those are the first, the second and the last. The rest send what the second does.
    """
    last = recipe.parallel.context - 1
    rehearsals = [rehearse(recipe, rank) for rank in context_ranks or {0, min(1, last), last}]
    return [_worst([_stage(recipe, own, index) for own in rehearsals]) for index in range(recipe.parallel.pipeline)]


def _worst(ranks: list[Stage]) -> Stage:
    memory = max((rank.memory for rank in ranks), key=lambda memory: memory.total)
    return Stage(ranks[0].parameters, memory, Traffic(*map(max, zip(*(rank.traffic for rank in ranks), strict=True))))


def _stage(recipe: Recipe, rehearsal: Rehearsal, index: int) -> Stage:
    stages, hidden = recipe.parallel.pipeline, rehearsal.hidden_bytes
    depth = len(rehearsal.layers) // stages

    def as_run(layers: list[Part]) -> list[Part]:
        return [_recomputed(layer, hidden) for layer in layers] if recipe.training.recompute else layers

    entrance = rehearsal.embedding if index == 0 else Part(Weights(), Usage(hidden, hidden), Usage(-hidden))
    head = rehearsal.head if index == stages - 1 else Part(Weights(), Usage(), Usage(0, hidden))
    if recipe.model.tie_embeddings and stages == 1:
        head = _tied(head, rehearsal.embedding.weights)

    parts, heads = [entrance, *as_run(rehearsal.layers[index * depth : (index + 1) * depth]), head], [head]
    for further in rehearsal.depths if index == stages - 1 else ():
        parts += [further.entrance, *as_run(further.layers), further.head]
        heads.append(further.head)
    weights = Weights.total(part.weights for part in parts)
    if len(heads) > 1 and stages > 1 and not recipe.model.tie_embeddings:  # prediction's copy of the embedding
        weights = Weights.total([weights, rehearsal.embedding.weights])
    one_pass = _one_pass(parts)
    kept = sum(part.forward.change for part in parts) - sum(part.forward.change for part in heads)
    under_way = min(stages - index, micro_batch_count(recipe))  # the schedule alternates once the pipeline is full
    peak = (under_way - 1) * kept + one_pass.peak + rehearsal.buffer_bytes
    logits = _one_pass(heads).peak if index == stages - 1 else 0
    memory = _memory(recipe, weights, under_way * kept, logits, peak)
    return Stage(weights.elements, memory, _traffic(recipe, rehearsal, index, weights, one_pass.sent))


def _one_pass(parts: list[Part]) -> Usage:
    return sum([*(part.forward for part in parts), *(part.backward for part in reversed(parts))], Usage())


def _recomputed(layer: Part, hidden: int) -> Part:
    """Forward keeps only the output. Backward runs forward again, and holds on to its input and second output."""
    forward = Usage(hidden, layer.forward.peak, layer.forward.sent)
    again = layer.forward + Usage(hidden) + layer.backward
    return Part(layer.weights, forward, Usage(-hidden, again.peak, again.sent))


def _tied(head: Part, embedding: Weights) -> Part:
    """The output layer has no weight of its own, and its gradient waits for the embedding's."""
    weights = Weights(*(own - shared for own, shared in zip(head.weights, embedding, strict=True)))
    backward = head.backward
    return Part(weights, head.forward, Usage(backward.change + embedding.bytes, backward.peak, backward.sent))


def _memory(recipe: Recipe, weights: Weights, activations: int, logits: int, peak_of_pass: int) -> Memory:
    sharers = recipe.parallel.data * recipe.parallel.context
    optimizer = _FLOAT32 * (2 * weights.elements + weights.narrow) // sharers  # Adam's two moments, and master weights
    # Unless it is fused, as it is on a GPU, Adam takes the roots of all its second moments at once.
    is_fused = platforms.served_by(recipe.kernels.backend).has_cuda_extensions
    update = 0 if is_fused else _FLOAT32 * weights.elements // sharers
    setup = weights.bytes - optimizer  # before there is an optimizer, the weights are copied into one buffer
    scratch = max(peak_of_pass, update, setup) - activations - logits
    return Memory(weights.bytes, _FLOAT32 * weights.elements, optimizer, activations, logits, max(0, scratch))


def _traffic(recipe: Recipe, rehearsal: Rehearsal, index: int, weights: Weights, sent: Counter[str]) -> Traffic:
    parallel, count = recipe.parallel, micro_batch_count(recipe)
    neighbours = (index > 0) + (index < parallel.pipeline - 1)
    pipeline = count * neighbours * rehearsal.hidden_bytes
    has_copy = recipe.model.tie_embeddings or recipe.model.prediction is not None
    if has_copy and neighbours == 1:  # the first and last stages add their copies' gradients
        pipeline += all_reduce_bytes(_FLOAT32 * rehearsal.embedding.weights.elements, 2)
    sharers = parallel.data * parallel.context
    return Traffic(
        tensor=count * sent["tensor"] + all_reduce_bytes(_FLOAT32 * weights.summed, parallel.tensor),
        context=count * sent["context"],
        pipeline=pipeline,
        data=(_FLOAT32 * weights.elements + weights.bytes) * (sharers - 1) // sharers,  # gradients out, weights back
    )
