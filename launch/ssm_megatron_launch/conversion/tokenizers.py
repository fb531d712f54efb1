"""Carries a model's tokenizer into a converted folder."""

import logging
import shutil
from pathlib import Path
from typing import Any

import tokenizers

from ssm_megatron.convert.config_files import read_config, write_config
from ssm_megatron_launch.conversion.sources import Source
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.tokenizers import COMPANIONS, JsonTokenizer, load_tokenizer

_log = logging.getLogger(__name__)


def write_tokenizer(source: Source, folder: Path) -> dict[str, Any]:
    """Returns `eos_token` and `eos_token_id`, where they are known."""
    path, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if source.bytes_end is not None:
        _write_bytes_tokenizer(path)
        end: str | None = _byte_token(source.bytes_end)
    else:
        original = _file_of(source)
        for name in COMPANIONS:
            if (companion := (original.parent if original else source.folder) / name).is_file():
                shutil.copyfile(companion, folder / name)
        if original is None:
            _log.warning(
                "%s has no tokenizer.json, so the model will take only token ids; for text, convert with one there",
                source.folder,
            )
            return {}
        shutil.copyfile(original, path)
        end = source.eod_token
    token = _end_token(path, end, source.origin.get("config", {}).get("eos_token_id"))
    given = read_config(settings) if settings.is_file() else {"tokenizer_class": "PreTrainedTokenizerFast"}
    if not settings.is_file() or (token and not given.get("eos_token")):
        write_config(settings, given | {"eos_token": token.get("eos_token")})
    return token


def _file_of(source: Source) -> Path | None:
    if source.tokenizer is None:
        return None
    if Path(source.tokenizer).is_file():
        return Path(source.tokenizer)
    tokenizer = load_tokenizer(source.tokenizer, source.eod_token)  # a folder, or a name on the hub
    assert isinstance(tokenizer, JsonTokenizer)
    return tokenizer.path


def _end_token(path: Path, name: str | None, configured: Any) -> dict[str, Any]:
    """The one that training would use, or else the config's."""
    try:
        inner = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"the source's tokenizer.json is damaged: {error}") from None
    try:
        number = JsonTokenizer(path, name).eod
    except UserError:
        number = configured[0] if isinstance(configured, list) and configured else configured
    token = inner.id_to_token(number) if isinstance(number, int) and number >= 0 else None
    return {} if token is None else {"eos_token": token, "eos_token_id": number}


def _byte_token(value: int) -> str:
    return f"<0x{value:02X}>"


def _write_bytes_tokenizer(path: Path) -> None:
    """With no character in its vocabulary, it falls back to each one's UTF-8 bytes."""
    vocabulary = {_byte_token(value): value for value in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    tokenizer.save(str(path))
