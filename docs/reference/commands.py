"""Writes commands.md, beside this file, from the command line's own help."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from ssm_megatron_launch.cli import app

PAGE = Path(__file__).with_suffix(".md")
HEAD = """<!-- Written by `python docs/reference/commands.py`, from the command line's own help. -->

# Commands

`ssm-megatron` and `python -m ssm_megatron` are the same program. A mistake in a command, a recipe or the data gives one
message and status 2. [Run on a cluster](../clusters.md#stop-a-job) lists the other statuses."""


def page() -> str:
    commands = typer.main.get_command(app).commands
    return "\n\n".join([HEAD, *(block for item in commands.items() for block in _blocks(*item))]) + "\n"


def _blocks(name: str, command: Any) -> Iterator[str]:
    yield f"## `ssm-megatron {name}`"
    yield inspect.cleandoc(command.help)
    yield "\n".join(["| Argument | Default | Meaning |", "| --- | --- | --- |", *map(_row, command.params)])


def _row(parameter: Any) -> str:
    words = parameter.opts[:1] if parameter.param_type_name == "option" else []
    if not getattr(parameter, "is_flag", False):
        words = [*words, parameter.metavar or "VALUE"]
    has_default = parameter.default is not None and parameter.default is not False
    default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
    return f"| `{' '.join(words).replace('|', ' or ')}` | {default} | {parameter.help or ''} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    print(f"Wrote {PAGE}")
