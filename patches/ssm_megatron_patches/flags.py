"""Settings on the command line of someone else's script: our own flags, and MindSpeed-LLM's."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ssm_megatron.errors import SettingsError
from ssm_megatron.settings.reading import merge, parse_override
from ssm_megatron_patches.declaration import Patch

_MAMBA2_FLAGS = {
    "--mamba-d-ssm": "ssm_size",
    "--mamba-chunk-size": "chunk_size",
    "--mamba-d-conv": "conv_width",
    "--mamba-expand": "expand",
}
_ALGORITHM = "--context-parallel-algo"
_LAYOUTS = {"mamba_cp_algo": "contiguous", "ulysses_cp_algo": "contiguous", "megatron_cp_algo": "zigzag"}
_SWITCHES = {"--use-fused-rmsnorm": "rms_norm", "--use-fused-swiglu": "swiglu"}
_FLAGS = ("--ssm-config", "--ssm-backend", "--ssm-set", _ALGORITHM, *_MAMBA2_FLAGS, *_SWITCHES)
# argparse would take the value -a.yaml for a flag, stop at --, and refuse a script's own --use-fused-swiglu=no.
# Such words get a prefix that no command line can hold.
_NO_FLAG, _PLAIN = re.compile(rf"(?!--.)|({'|'.join(_SWITCHES)})="), "\0"
_parse_unpatched = argparse.ArgumentParser.parse_known_args


class _InOrder(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.given.append((option_string, "".join(values).removeprefix(_PLAIN)))


def _split(words: Sequence[str], flags: Sequence[str] = _FLAGS) -> tuple[list[tuple[str, str]], list[str]]:
    """Each use of `flags` with its value, and all other words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in flags:
        parser.add_argument(flag, action=_InOrder, nargs=0 if flag in _SWITCHES else None)
    marked = [_PLAIN + word if _NO_FLAG.match(word) else word for word in words]
    try:
        found, others = _parse_unpatched(parser, marked, argparse.Namespace(given=[]))
    except argparse.ArgumentError as error:
        raise SettingsError(f"{error.argument_name} needs a value") from None
    return found.given, [word.removeprefix(_PLAIN) for word in others]


def settings_in(words: Sequence[str]) -> list[dict[str, Any] | str]:
    """Files first, and then the other flags in their order."""
    given, _ = _split(words)
    files: list[dict[str, Any] | str] = [value for flag, value in given if flag == "--ssm-config"]
    return files + [_setting(flag, value) for flag, value in given if flag != "--ssm-config"]


def _setting(flag: str, value: str) -> dict[str, Any]:
    if flag == _ALGORITHM:
        if value not in _LAYOUTS:
            raise SettingsError(f"{flag} must be one of {', '.join(_LAYOUTS)}, not {value!r}")
        return {"context_layout": _LAYOUTS[value]}
    if flag in _SWITCHES:
        return {"npu": {_SWITCHES[flag]: True}}
    if flag == "--ssm-backend":
        return {"backend": value}
    override = f"mamba2.{_MAMBA2_FLAGS[flag]}={value}" if flag in _MAMBA2_FLAGS else value
    return parse_override(override, "mamba2.conv_width=4")


def defaults_in(arguments: Any) -> dict[str, Any]:
    """From a script's parsed arguments. One that declares MindSpeed's flags has its own defaults for them."""
    declared = [*_MAMBA2_FLAGS, *[_ALGORITHM] * (getattr(arguments, "context_parallel_size", 1) > 1)]
    values = {flag: getattr(arguments, flag[2:].replace("-", "_"), None) for flag in declared}
    return functools.reduce(merge, (_setting(flag, str(v)) for flag, v in values.items() if v is not None), {})


def has_mindspeed_flags(words: Sequence[str]) -> bool:
    return any(not flag.startswith("--ssm-") for flag, _ in _split(words)[0])


def patches(words: Sequence[str]) -> list[Patch]:
    if not _split(words)[0] and "--help" not in words:
        return []
    reason = "the script's parser would refuse the flags that we have read"
    return [Patch("argparse:ArgumentParser.parse_known_args", _past_our_flags, reason, signature="self, args")]


def _past_our_flags(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def wrapper(self: argparse.ArgumentParser, args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        if args is None or list(args) == sys.argv[1:]:
            self.epilog = f"{self.epilog or ''} ssm_megatron also takes {', '.join(_FLAGS)}."
            own = self._option_string_actions  # a parser that declares a flag still gets it
            _, args = _split(sys.argv[1:], [flag for flag in _FLAGS if flag not in own])
        return parse(self, args, namespace)

    return wrapper
