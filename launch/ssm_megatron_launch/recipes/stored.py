"""A model on disk: a run folder, a checkpoint in one, or what `convert` wrote."""

import functools
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ssm_megatron.convert.blocks import blocks_of
from ssm_megatron.settings.keys import Section, checked_keys, validated
from ssm_megatron.settings.reading import read_yaml
from ssm_megatron.storage.files import DamagedError, reading
from ssm_megatron.storage.manifest import verify
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.schema import Model, Precision
from ssm_megatron_launch.recipes.tokenizers import JsonTokenizer, Tokenizer, load_tokenizer

_log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
DESCRIPTION = "model.yaml"
_CONFIGS = ("generation_config", "config")  # of an origin; the first wins


class Description(Section):
    """The `model.yaml` of a converted model. Its weights lie beside it, as a distributed checkpoint of Megatron."""

    version: Literal[1] = 1
    model: Model
    precision: Precision
    tokenizer: str | None = None  # "bytes", or a file in the same folder
    eod_token: str | None = None
    origin: dict[str, Any] = {}  # noqa: RUF012  # what an export should repeat, such as the family


@dataclass(frozen=True)
class StoredModel:
    folder: Path  # holds the weights
    description: Description  # its tokenizer is a name that `load_tokenizer` takes, and its vocabulary is set
    is_converted: bool

    @property
    def vocab_size(self) -> int:
        if self.description.model.vocab_size is None:
            raise UserError(f"{self.folder} does not state model.vocab_size")
        return self.description.model.vocab_size

    def load_tokenizer(self) -> Tokenizer | None:
        name = self.description.tokenizer
        if name in (None, "bytes") or not self.is_converted:
            return None if name is None else load_tokenizer(name, self.description.eod_token)
        tokenizer = JsonTokenizer(Path(str(name)), self.description.eod_token)  # not the one that training shares
        tokenizer.inner.encode_special_tokens = False  # as in transformers: a chat template spells them in its text
        return tokenizer

    def origin(self) -> dict[str, Any]:
        """Without the source's special token ids, if training has since ended documents with another token."""
        origin = self.description.origin
        if self.is_converted or not origin or (tokenizer := self.load_tokenizer()) is None:
            return origin
        if tokenizer.eod in _end_tokens(origin):
            return origin
        ids = {"bos_token_id": None, "eos_token_id": tokenizer.eod, "pad_token_id": None}
        return origin | {name: origin[name] | ids for name in _CONFIGS if name in origin}

    def end_tokens(self, tokenizer: Tokenizer | None) -> list[int]:
        """A published model may name several, such as the end of a turn."""
        return [*_end_tokens(self.origin()), *([] if tokenizer is None else [tokenizer.eod])]


def _end_tokens(origin: dict[str, Any]) -> list[int]:
    """Those at which transformers stops."""
    named: Any = next((ids for name in _CONFIGS if (ids := origin.get(name, {}).get("eos_token_id")) is not None), [])
    return named if isinstance(named, list) else [named]


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("checkpoints/*"))
    return sorted(int(name[1]) for name in names if name)


def checkpoint_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def open_stored(name: str | Path, checksums: bool = False) -> StoredModel:
    """A run folder stands for its last checkpoint whose weights are whole.

    Without `checksums` the weights are not read, and are checked by their size alone.
    """
    folder = Path(os.path.expanduser(name))
    damage: list[DamagedError] = []
    for candidate in [checkpoint_of(folder, step) for step in reversed(saved_steps(folder))] or [folder]:
        try:
            stored = _open(candidate, name, checksums, is_checkpoint=candidate != folder)
        except DamagedError as error:
            damage.append(error)
            continue
        if os.environ.get("RANK", "0") == "0":
            for found in damage:
                _warn_once(f"{found}. Using {candidate.name} instead")
        return stored
    raise damage[0]


@functools.cache
def _warn_once(message: str) -> None:
    """A command may open its model several times."""
    _log.warning("warning: %s", message)


def _open(folder: Path, name: str | Path, checksums: bool, is_checkpoint: bool) -> StoredModel:
    if (folder / DESCRIPTION).is_file():
        from ssm_megatron.convert.megatron_files import checked_reader  # slow, and a new run does not need it

        description = _validated(read_yaml(folder / DESCRIPTION), folder / DESCRIPTION)
        if description.tokenizer not in (None, "bytes"):
            description = description.model_copy(update={"tokenizer": str(folder.resolve() / description.tokenizer)})
        verify(folder, tensors=checksums)
        checked_reader(folder, blocks_of(description.model))  # Megatron would skip a tensor that is not asked for
        return StoredModel(folder, description, is_converted=True)
    if is_checkpoint or (folder / "checkpoint.json").is_file():
        origin = read_checkpoint_description(folder).get("origin", {})
        verify(folder, tensors=checksums, optimizer=False)
        return StoredModel(folder, _of_checkpoint(folder, origin), is_converted=False)
    if (folder / "config.json").is_file():
        raise UserError(f"{name} is in transformers' format; run `ssm-megatron convert {name} TARGET --to megatron`")
    if (folder / "recipe.yaml").is_file():
        raise UserError(f"{name} has no checkpoint yet")
    problem = "is not a run, a checkpoint or a converted model" if folder.exists() else "does not exist"
    raise UserError(f"{name} {problem}")


def read_checkpoint_description(folder: Path) -> dict[str, Any]:
    """It comes before the manifest, since a newer format must not be taken for damage."""
    with reading(folder, "checkpoint.json"):
        description = json.loads((folder / "checkpoint.json").read_bytes())
        if description["version"] > CHECKPOINT_VERSION:
            raise UserError(f"{folder} has format {description['version']}, which needs a newer ssm-megatron")
    return description


def _of_checkpoint(folder: Path, origin: dict[str, Any]) -> Description:
    from ssm_megatron.storage.reading import CheckpointReader  # slow, and a new run does not need it

    recipe = read_yaml(folder / "recipe.yaml")
    data, carried = recipe["data"], folder / "tokenizer.json"
    tokenizer = str(carried.resolve()) if carried.is_file() else data["tokenizer"]
    rows = recipe["model"]["vocab_size"] or CheckpointReader(folder).size("embedding.word_embeddings.weight")[0]
    model = recipe["model"] | {"vocab_size": rows}
    raw = {"model": model, "precision": recipe["training"]["precision"], "origin": origin}
    return _validated(raw | {"tokenizer": tokenizer, "eod_token": data["eod_token"]}, folder / "recipe.yaml")


def _validated(raw: Any, origin: Path) -> Description:
    if not isinstance(raw, dict):
        raise UserError(f"{origin} is damaged: it is not a mapping")
    if isinstance(raw.get("version"), int) and raw["version"] > 1:
        raise UserError(f"{origin} has format {raw['version']}, which needs a newer ssm-megatron")
    return validated(Description, checked_keys(raw, str(origin), Description), prefix=f"{origin}: ")
