"""Whether a tokenizer is the one that made a corpus, or that a run began with."""

from pathlib import Path

from ssm_megatron_launch.recipes.schema import Data
from ssm_megatron_launch.recipes.tokenizers import load_tokenizer


def changed_tokenizer(checkpoint: Path, saved: Data, asked: Data) -> str | None:
    """How the tokenizer of `asked` differs from that of a checkpoint, whose recipe has `saved`."""
    carried = checkpoint / "tokenizer.json"
    if not carried.is_file() and saved.tokenizer != "bytes":  # early checkpoints have no copy to compare with
        return None
    theirs = load_tokenizer(str(carried) if carried.is_file() else "bytes", saved.eod_token)
    ours = asked.load_tokenizer()
    if theirs.unique_identifiers != ours.unique_identifiers and theirs.rules() != ours.rules():
        if saved.tokenizer == asked.tokenizer:
            return f"data.tokenizer {asked.tokenizer} has changed since its copy {carried} was made"
        return f"data.tokenizer was {saved.tokenizer} and is {asked.tokenizer}, which gives other tokens"
    if theirs.eod != ours.eod:
        return (
            f"documents ended with token {theirs.eod}, and data.tokenizer {asked.tokenizer} ends them with {ours.eod}"
        )
    return None
