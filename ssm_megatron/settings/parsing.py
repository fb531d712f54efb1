"""YAML 1.2 as plain data, within limits, with the location of every key."""

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from ssm_megatron.errors import SettingsError
from ssm_megatron.settings.locations import Location, joined

DEEPEST_NESTING = 32
MOST_ALIASED_VALUES = 100_000

_TOO_DEEP = f"values are nested beyond the limit of {DEEPEST_NESTING} levels"
_TAG = "tag:yaml.org,2002:"
_DIGITS = re.compile(r"[-+]?\d[\d,.]*(?:[eE][-+]?\d+)?%?")
_HINTS = {
    r"'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the Markdown fence",
    "undefined alias|scanning an alias": "put quotes around a value that starts with *",
    "unknown escape|escape sequence": "put single quotes around a value with backslashes",
    "determine a constructor": "settings are plain data, and never run code",
    "mapping values are not allowed": "check the indentation, and put quotes around a value that holds ': '",
}


def parse_yaml(text: str, where: Callable[[int], str], key: str = "") -> tuple[Any, dict[str, Location]]:
    """The value of `key`, and the locations of all that is in it. `where` names a line of the text, counted from 1."""
    yaml = YAML(typ="safe", pure=True)  # YAML 1.2: 3e-3 is a number, and `off` is a word
    yaml.Constructor, yaml.max_depth = _PlainConstructor, DEEPEST_NESTING
    yaml.composer.warn_double_anchors = False  # YAML allows them
    try:
        roots = [root for root in yaml.compose_all(text) if not _is_empty(root)]
        if len(roots) > 1:
            raise _refusal("a second document starts here; remove the '---' before it", roots[1])
        if not roots:
            return None, {key: Location(where(1), is_section=True)}
        _check(roots[0])
        value = yaml.constructor.construct_document(roots[0])
    except MaxDepthExceededError as error:
        raise SettingsError(f"{where(error.problem_mark.line + 1)}: {_TOO_DEEP}") from None
    except MarkedYAMLError as error:
        raise SettingsError(_worded(error, where) + _hidden_space(text)) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SettingsError(f"{where(line)}: the character U+{error.character:04X} is not allowed") from None
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # a bad directive or escape
        raise SettingsError(f"{where(1)}: not YAML 1.2: {str(error).splitlines()[0]}") from None
    return value, dict(_locations(roots[0], key, roots[0], where))


def _check(root: Node) -> None:
    """Follows every alias before any value is built. ruamel.yaml limits only the nesting that is written out."""
    seen: set[Node] = set()
    for count, path in enumerate(_paths((root,))):
        node, latest = path[-1], max(path, key=lambda step: step.start_mark.line)  # an alias comes after its anchor
        if node in path[:-1]:
            raise _refusal(f"the alias *{node.anchor} is inside the value that it stands for", latest)
        if len(path) > DEEPEST_NESTING:
            raise _refusal(_TOO_DEEP, latest)
        if count - len(seen) > MOST_ALIASED_VALUES:
            raise _refusal(f"aliases expand to more than the limit of {MOST_ALIASED_VALUES:,} values", latest)
        if isinstance(node, MappingNode):
            _rejoin_numbers(node)
            _check_duplicates(node)
        elif node.tag in (f"{_TAG}timestamp", f"{_TAG}value"):  # types of YAML 1.1; 2024-06-01 may name a folder
            node.tag = f"{_TAG}str"
        seen.add(node)


def _paths(path: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    """From the root to each node, in the order of the text."""
    yield path
    if not isinstance(node := path[-1], ScalarNode):
        for child in itertools.chain(*node.value) if isinstance(node, MappingNode) else node.value:
            yield from _paths((*path, child))


class _PlainConstructor(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except (ValueError, LookupError, TypeError, AssertionError):
            what = reprlib.repr(node.value) if isinstance(node, ScalarNode) else "this"
            raise _refusal(f"{what} cannot be read as {node.tag.removeprefix(_TAG)}", node) from None


def _is_empty(node: Node) -> bool:
    return node.tag == f"{_TAG}null" and node.value == ""


def _rejoin_numbers(mapping: MappingNode) -> None:
    """To YAML, {steps: 1,000} is the value 1 and then a key 000."""
    pairs: list[tuple[Node, Node]] = []
    for key, value in mapping.value:
        before = pairs[-1][1] if pairs and mapping.flow_style and _is_empty(value) else None
        if (
            before is not None
            and before.end_mark.index + 1 == key.start_mark.index
            and all(isinstance(node, ScalarNode) and _DIGITS.fullmatch(node.value) for node in (before, key))
        ):
            before.value, before.tag, before.end_mark = f"{before.value},{key.value}", f"{_TAG}str", key.end_mark
        else:
            pairs.append((key, value))
    mapping.value = pairs


def _check_duplicates(mapping: MappingNode) -> None:
    """The library's own check passes over a mapping that merges another."""
    seen: dict[str, Node] = {}
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            raise _refusal("a key must be a single word", key)
        if key.value in seen:
            first = seen[key.value].start_mark.line + 1
            raise _refusal(f"found duplicate key {reprlib.repr(key.value)}, which line {first} has already", key)
        seen[key.value] = key


def _locations(node: Node, key: str, written: Node, where: Callable[[int], str]) -> Iterator[tuple[str, Location]]:
    is_section = isinstance(node, MappingNode) or node.tag == f"{_TAG}null"
    text = node.value if isinstance(node, ScalarNode) else None
    yield key, Location(where(written.start_mark.line + 1), is_section, text)
    if isinstance(node, MappingNode):
        for name, value in node.value:  # merged keys come first by now
            yield from _locations(value, joined(key, name.value), name, where)
    elif isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            yield from _locations(item, f"{key}[{index}]", item, where)


def _refusal(problem: str, at: Any) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def _worded(error: MarkedYAMLError, where: Callable[[int], str]) -> str:
    line = (error.problem_mark or error.context_mark).line + 1
    message = f"{where(line)}: {error.problem}"
    if error.context and error.context_mark and where(error.context_mark.line + 1) != where(line):
        message += f", {error.context} that starts on line {error.context_mark.line + 1}"
    hints = [hint for sign, hint in _HINTS.items() if re.search(sign, f"{error.context} {error.problem}")]
    return "; ".join([message, *hints])


def _hidden_space(text: str) -> str:
    """Text that was copied from a web page may look right and not be."""
    found = re.search(r"^[^#\n]*:\xa0|^ *\xa0", text, re.MULTILINE)
    line = text.count("\n", 0, found.end()) + 1 if found else None
    return f"; line {line} has a no-break space where YAML needs a plain one" if line else ""
