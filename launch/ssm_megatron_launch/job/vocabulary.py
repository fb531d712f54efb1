"""Which rows of a raised `model.vocab_size` a run has, when it starts from another model."""

from pathlib import Path

from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import vocab_size
from ssm_megatron_launch.recipes.stored import StoredModel


def without_idle_rows(recipe: Recipe, initial: StoredModel | None, resumed: Path | None) -> Recipe:
    """Drops the rows that neither the initial model nor the tokenizer has. Scoring them would change that model's loss.

    `resumed` is the run's own checkpoint. Its rows stand, so the initial model may be gone.
    """
    if initial is not None:
        rows = max(initial.vocab_size, recipe.data.load_tokenizer().vocab_size)
    elif resumed is not None and recipe.init_from is not None:
        from ssm_megatron.storage.reading import CheckpointReader  # slow, and other runs do not need it yet

        rows = CheckpointReader(resumed).size("embedding.word_embeddings.weight")[0]
    else:
        return recipe
    return recipe.replaced(model={"vocab_size": rows}) if rows < vocab_size(recipe) else recipe
