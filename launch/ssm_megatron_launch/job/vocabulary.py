"""Which rows of a raised `model.vocab_size` a run has, when it starts from another model."""

from collections.abc import Sequence
from pathlib import Path

from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron_launch.data.corpus import Corpus
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.layout import vocab_size
from ssm_megatron_launch.recipes.stored import StoredModel


def without_idle_rows(
    recipe: Recipe, corpora: Sequence[Corpus], initial: StoredModel | None, resumed: Path | None
) -> Recipe:
    """Drops the rows that neither the initial model nor the data has. Scoring them would change that model's loss.

    `resumed` is the run's own checkpoint. Its rows stand, so the initial model may be gone.
    """
    asked = rows = vocab_size(recipe)
    if initial is not None:
        known = max(initial.vocab_size, recipe.data.load_tokenizer().vocab_size)
        # Only a sample of a corpus is read, so one token beyond the tokenizer's means that any row may be in use.
        if known < asked and all(corpus.largest_token < known for corpus in corpora):
            rows = known
    elif resumed is not None and recipe.init_from is not None:
        rows = CheckpointReader(resumed).size("embedding.word_embeddings.weight")[0]
    return recipe.replaced(model={"vocab_size": rows}) if rows < asked else recipe
