"""Which parallel sizes a recipe allows."""

from collections.abc import Callable

from ssm_megatron.mixers.settings import LISTED_SIZES, LayerConfig, parallel_obstacle
from ssm_megatron.parallel.layouts import length_multiple
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.schema import Recipe


def vocab_size(recipe: Recipe) -> int:
    """The rows that are scored. They never depend on the layout, since that would change the loss."""
    return recipe.model.vocab_size or -(-recipe.data.load_tokenizer().vocab_size // 128) * 128


def check_vocabulary(recipe: Recipe) -> None:
    if vocab_size(recipe) < (needed := recipe.data.load_tokenizer().vocab_size):
        raise UserError(f"model.vocab_size={vocab_size(recipe)} is below the tokenizer's {needed}")


def with_world_size(recipe: Recipe, world_size: int, data_is_fixed: bool) -> Recipe:
    parallel = recipe.parallel
    replica = parallel.ranks // parallel.data
    sizes = f"tensor {parallel.tensor} x context {parallel.context} x pipeline {parallel.pipeline}"
    if data_is_fixed and parallel.ranks != world_size:
        raise UserError(f"{sizes} x data {parallel.data} needs {parallel.ranks} ranks, but the job has {world_size}")
    if world_size % replica:
        raise UserError(f"{sizes} needs a multiple of {replica} ranks, but the job has {world_size}")
    return recipe.replaced(parallel={"data": world_size // replica})


def check_layout(recipe: Recipe) -> None:
    training = recipe.training
    if training.global_batch_size % training.micro_batch_size:
        raise UserError(
            f"training.micro_batch_size={training.micro_batch_size} must divide "
            f"training.global_batch_size={training.global_batch_size}"
        )
    for name, obstacle in _OBSTACLES.items():
        size = getattr(recipe.parallel, name)
        if reason := obstacle(recipe, size):
            legal = ", ".join(str(n) for n in LISTED_SIZES if not obstacle(recipe, n))
            raise UserError(f"parallel.{name}={size} is impossible: {reason}. Legal sizes: {legal}")


def _sections(recipe: Recipe) -> list[LayerConfig]:
    return [recipe.model.settings_of(kind.name) for kind in recipe.model.kinds]


def _context(recipe: Recipe, size: int) -> str | None:
    layout, length = recipe.parallel.context_layout, recipe.data.sequence_length
    if length % (pieces := length_multiple(layout, size)):
        return f"the {layout} layout cuts data.sequence_length={length} into {pieces} equal pieces"
    return parallel_obstacle(_sections(recipe), recipe.model.hidden_size, "context", size)


def _tensor(recipe: Recipe, size: int) -> str | None:
    local_length = recipe.data.sequence_length // recipe.parallel.context
    if reason := parallel_obstacle(_sections(recipe), recipe.model.hidden_size, "tensor", size):
        return reason
    for kind in recipe.model.kinds:
        if size > 1 and kind.needs_sequence_parallel and not recipe.parallel.sequence:
            return f"{kind.needs_sequence_parallel} needs parallel.sequence under tensor parallelism"
    if recipe.parallel.sequence and local_length % size:
        return f"with parallel.sequence it must divide the {local_length} tokens of a context rank"
    return None


def _pipeline(recipe: Recipe, size: int) -> str | None:
    layers = len(recipe.model.layers)
    return f"it must divide the {layers} layers" if layers % size else None


def _data(recipe: Recipe, size: int) -> str | None:
    batches = recipe.training.global_batch_size // recipe.training.micro_batch_size
    if batches % size:
        return f"it must divide the {batches} micro-batches of a step (global_batch_size / micro_batch_size)"
    return None


_OBSTACLES: dict[str, Callable[[Recipe, int], str | None]] = {
    "context": _context,
    "tensor": _tensor,
    "pipeline": _pipeline,
    "data": _data,
}
