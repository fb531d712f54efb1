"""Carries a model's tokenizer into a converted folder."""

import logging
import shutil
from pathlib import Path
from typing import Any

import tokenizers

from ssm_megatron.convert.config_files import read_config, write_config
from ssm_megatron.convert.family import Family
from ssm_megatron_launch.conversion.sources import Source
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes.stored import configured_end_tokens
from ssm_megatron_launch.recipes.templates import template_tokens
from ssm_megatron_launch.recipes.tokenizers import COMPANIONS, JsonTokenizer, load_tokenizer

_log = logging.getLogger(__name__)
# The classes of particular models rebuild a tokenizer by their own rules, and this one follows tokenizer.json.
PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token


def write_tokenizer(source: Source, folder: Path) -> dict[str, Any]:
    """Returns `eos_token` and `eos_token_id`, where they are known."""
    path, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    configured = next(iter(configured_end_tokens(source.origin)), None)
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
        if source.stored is None:
            _add_named_tokens(folder)
            end = named_tokens(folder).get("eos_token") or _special_end(open_tokenizer(path), configured)
    tokenizer, given = open_tokenizer(path), _optional(settings)
    token = _end_token(tokenizer, path, end, configured)
    wanted = PLAIN_CLASS | given
    if token and not given.get("eos_token"):
        wanted |= end_settings(tokenizer, token["eos_token"], bool(given.get("split_special_tokens")))
    if wanted != given:
        write_config(settings, wanted)
    return token


def imported_reading(folder: Path, family: Family) -> dict[str, Any]:
    """The keys with which training reads text as transformers does with the tokenizer there."""
    tokenizer = open_tokenizer(folder / "tokenizer.json")
    before = [tokenizer.id_to_token(token) for token in template_tokens(tokenizer)[0]]
    if len(before) > 1:
        _log.warning("warning: the tokenizer starts every text with %s, and training can add only one token", before)
    settings = _optional(folder / "tokenizer_config.json")
    if _is_overruled(tokenizer, name := family.tokenizer_class or str(settings.get("tokenizer_class"))):
        _log.warning(
            "warning: text is read as tokenizer.json says. In transformers 5, %s has other rules, so ids may differ",
            name,
        )
    splits = bool(settings.get("split_special_tokens"))
    return {"bos_token": before[0] if before else None, "split_special_tokens": splits}


def warn_of_forced_class(folder: Path, family: Family) -> None:
    """Of an export, whose files cannot keep transformers from taking the family's own class of tokenizer."""
    path = folder / "tokenizer.json"
    if family.tokenizer_class and path.is_file() and _is_overruled(open_tokenizer(path), family.tokenizer_class):
        _log.warning(
            "warning: for %s, AutoTokenizer replaces this tokenizer's rules with those of %s. Load it with %s instead",
            family.name,
            family.tokenizer_class,
            PLAIN_CLASS["tokenizer_class"],
        )


def _is_overruled(tokenizer: tokenizers.Tokenizer, class_name: str) -> bool:
    """The classes that our families' models name keep little of the file but its vocabulary."""
    cuts = repr(tokenizer.pre_tokenizer)
    if class_name.startswith("Qwen"):  # from 3.5 on, a word includes its combining marks
        is_alike = repr(tokenizer.normalizer) == "NFC()" and "Split" in cuts and "ByteLevel" in cuts
        return not is_alike or (r"\p{M}" in cuts) != class_name.startswith("Qwen3_5")
    if class_name.startswith("GPTNeoXTokenizer"):
        return not cuts.startswith("ByteLevel") or any(template_tokens(tokenizer))
    return class_name.startswith("LlamaTokenizer") and not cuts.startswith("Metaspace") and "ByteLevel" not in cuts


def end_settings(tokenizer: tokenizers.Tokenizer, end: str, splits: bool) -> dict[str, Any]:
    """Names the end token to transformers, which makes it special, unless that would change how a text is cut."""
    added = tokenizer.get_added_tokens_decoder().values()
    if splits or any(token.content == end for token in added):
        return {"eos_token": end}
    return {} if any(token.special for token in added) else {"eos_token": end, "split_special_tokens": True}


def named_tokens(folder: Path) -> dict[str, str]:
    """`eos_token` and its like, from the files where transformers finds them."""
    named = {key: _content(value) for key, value in _settings(folder).items() if key.endswith("_token")}
    return {key: token for key, token in named.items() if isinstance(token, str)}


def _settings(folder: Path) -> dict[str, Any]:
    """The two older files count only where the newer list of added tokens is absent."""
    settings = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    added = {number: {"content": token} for token, number in _optional(folder / "added_tokens.json").items()}
    return settings | _optional(folder / "special_tokens_map.json") | {"added_tokens_decoder": added}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(folder: Path) -> list[str]:
    settings = _settings(folder)
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
    return [*named_tokens(folder).values(), *map(_content, more.values() if isinstance(more, dict) else more)]


def open_tokenizer(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"the source's tokenizer.json is damaged: {error}") from None


def _optional(path: Path) -> dict[str, Any]:
    return read_config(path) if path.is_file() else {}


def _add_named_tokens(folder: Path) -> None:
    """Puts into tokenizer.json the tokens that transformers would add to it from the other files."""
    tokenizer = open_tokenizer(folder / "tokenizer.json")
    try:
        special = _special_tokens(folder)
        listed = sorted((_settings(folder)["added_tokens_decoder"] or {}).items(), key=lambda item: int(item[0]))
        entries = [entry for _, entry in listed]
        entries += [{"content": name} for name in special if tokenizer.token_to_id(name) is not None]
        tokens: dict[str, tokenizers.AddedToken] = {}
        for entry in entries:
            flags = {"special": entry["content"] in special} | {flag: entry[flag] for flag in _FLAGS if flag in entry}
            tokens.setdefault(entry["content"], tokenizers.AddedToken(entry["content"], **flags))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"the files beside the source's tokenizer.json list a damaged token: {error!r}") from None
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if missing := [token for name, token in tokens.items() if name not in present]:
        tokenizer.add_tokens(missing)
        tokenizer.save(str(folder / "tokenizer.json"))


def _file_of(source: Source) -> Path | None:
    if source.tokenizer is None:
        return None
    if Path(source.tokenizer).is_file():
        return Path(source.tokenizer)
    tokenizer = load_tokenizer(source.tokenizer, source.eod_token)  # a folder, or a name on the hub
    assert isinstance(tokenizer, JsonTokenizer)
    return tokenizer.path


def _special_end(tokenizer: tokenizers.Tokenizer, configured: int | None) -> str | None:
    """A config often keeps its family's default id, which in another vocabulary is an ordinary token."""
    token = None if configured is None else tokenizer.get_added_tokens_decoder().get(configured)
    return token.content if token is not None and token.special else None


def _end_token(inner: tokenizers.Tokenizer, path: Path, name: str | None, configured: int | None) -> dict[str, Any]:
    """The one that training would use, or else the config's."""
    try:
        number: int | None = JsonTokenizer(path, name).eod
    except UserError:
        number = configured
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
