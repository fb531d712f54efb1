"""The pages, and the blocks of code in them.

A comment on the line before a block says how to test it:

    <!-- not run: needs a cluster -->    its commands are only parsed
    <!-- ranks: 2 -->                    Python that runs on so many ranks, after `init_process_group`

A YAML block whose first line is `# NAME.yaml` is that file, for the page's later commands.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_MARK = re.compile(r"not run: (needs .+|changes the checkout)|ranks: (\d+)|fmt:off|")


class Block(NamedTuple):
    language: str
    text: str
    is_run: bool
    ranks: int | None

    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [command.strip() for line in lines for command in line.split("&&") if command.strip()]


class Call(NamedTuple):
    """A command that reaches `ssm-megatron`."""

    words: list[str]
    ranks: int | None  # if torchrun starts it
    output: str | None  # the file after `>`


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    for comment, language, text in _BLOCK.findall(page.read_text()):
        mark = _MARK.fullmatch(comment)
        assert mark, f"{name_of(page)} has an unknown mark: {comment}"
        assert language in ("sh", "python", "yaml", "toml", "text"), f"{name_of(page)} has a block of {language!r}"
        if not text.startswith("--8<--"):  # a snippet, which is tested where it lives
            yield Block(language, text, not mark[1], mark[2] and int(mark[2]))


def prose(page):
    return _BLOCK.sub("", page.read_text())


def call_in(command):
    words, output = shlex.split(command, comments=True), None
    if ">" in words:
        *words, _, output = words
    match words:
        case ["ssm-megatron", *rest]:
            return Call(rest, None, output)
        case ["torchrun", "--nproc-per-node", ranks, "-m", "ssm_megatron", *rest]:
            return Call(rest, int(ranks), output)
    for index, word in enumerate(words):
        if re.fullmatch(r"launch/\w+\.sh", word):
            return Call(["launch", *words[index + 1 :]], None, output)
    assert "-m ssm_megatron " not in command, f"this form of command is not tested: {command}"
    return None
