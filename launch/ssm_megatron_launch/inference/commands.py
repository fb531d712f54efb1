"""The work of `generate` and `evaluate`: starting the ranks, and printing what the first one finds."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ssm_megatron.ops.backends import BackendError
from ssm_megatron_launch.cluster.agent import Supervisor
from ssm_megatron_launch.cluster.nodes import Nodes
from ssm_megatron_launch.data.corpus import raw_files
from ssm_megatron_launch.data.documents import file_format, read_documents
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.inference.evaluation import Evaluation
from ssm_megatron_launch.inference.generation import Completion, Prompt, Token, completions
from ssm_megatron_launch.inference.loading import load_model, recipe_for
from ssm_megatron_launch.inference.sampling import Settings
from ssm_megatron_launch.job.kernel_options import parse_switches
from ssm_megatron_launch.job.preflight import check_devices
from ssm_megatron_launch.recipes.stored import open_stored

if TYPE_CHECKING:
    from ssm_megatron_launch.inference.model import LanguageModel


class ModelOptions(NamedTuple):
    """The arguments of `load_model`."""

    path: str
    tensor_parallel: int | None
    context_parallel: int
    backend: str
    precision: str | None
    npu: Sequence[str] = ()  # each is KEY=VALUE


def generate(
    loading: ModelOptions,
    prompt: str | None,
    tokens: str | None,
    file: str | None,
    stop_tokens: str | None,
    settings: dict[str, Any],
    as_json: bool,
) -> int:
    if sum(given is not None for given in (prompt, tokens, file)) != 1:
        raise UserError("give one of --prompt, --tokens and --prompts")
    prompts: list[Any] = (
        _read_prompts(file) if file is not None else [_integers(tokens, "--tokens") if prompt is None else prompt]
    )
    settings = settings | {"stop_tokens": _integers(stop_tokens, "--stop-tokens")}
    Settings(**settings)

    def work(model: "LanguageModel", leads: bool) -> None:
        new = model.stream(prompts, **settings)
        if leads:
            _print_in_order(new, completions((), len(prompts), model.tokenizer is not None), as_json)
        else:
            list(new)

    return _on_ranks(loading, work)


def evaluate(loading: ModelOptions, data: str, options: dict[str, Any], as_json: bool) -> int:
    def work(model: "LanguageModel", leads: bool) -> None:
        result = model.evaluate(data, **options)
        if leads:
            print(json.dumps(dataclasses.asdict(result)) if as_json else _report(result))

    return _on_ranks(loading, work)


def _on_ranks(loading: ModelOptions, work: Callable[["LanguageModel", bool], None]) -> int:
    npu = parse_switches(loading.npu)
    if "RANK" not in os.environ:
        sizes = (1 if loading.tensor_parallel is None else loading.tensor_parallel, loading.context_parallel)
        parallel = recipe_for(open_stored(loading.path), *sizes, loading.backend, loading.precision, npu).parallel
        if parallel.ranks > 1:
            check_devices(parallel.ranks)
            return Supervisor(Nodes(parallel.ranks), parallel.timeout_seconds, trains=False).run(sys.argv[1:])
    arguments: dict[str, Any] = loading._asdict() | {"npu": npu}
    with load_model(**arguments) as model:
        try:
            work(model, os.environ.get("RANK", "0") == "0")
        except BackendError as error:  # some limits depend on the input
            raise UserError(str(error)) from None
    return 0


def _integers(text: str | None, flag: str) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"{flag} takes token ids such as 1,2,3, not {text!r}") from None


def _read_prompts(name: str) -> list[Prompt]:
    prompts: list[Prompt] = []
    for path in map(Path, raw_files(name)):
        texts = ["".join(document) for document in read_documents(path, "text")]
        prompts += filter(None, texts[0].split("\n")) if file_format(path) == "text" else texts
    if not prompts:
        raise UserError(f"{name} holds no prompt")
    return prompts


def _print_in_order(tokens: Iterable[Token], results: list[Completion], as_json: bool) -> None:
    """The earliest unfinished prompt's text appears as it comes, and the later ones' wait for it."""
    count, finished = len(results), set()
    current = shown = 0

    def advance() -> None:
        nonlocal current, shown
        while current < count:
            result = results[current]
            text = " ".join(map(str, result.tokens)) if result.text is None else result.text
            if not as_json:
                print(text[shown:], end="", flush=True)
                shown = len(text)
            if current not in finished:
                return
            print(json.dumps(dataclasses.asdict(result)) if as_json else "", flush=True)
            current, shown = current + 1, 0

    for new in tokens:
        results[new.prompt].add(new)
        finished |= {new.prompt} if new.is_last else set()
        advance()
    finished = set(range(count))
    advance()


def _report(result: Evaluation) -> str:
    bits = "" if result.bits_per_byte is None else f"  bits per byte {result.bits_per_byte:.4f}"
    lines = [
        f"loss {result.loss:.4f}  perplexity {result.perplexity:.4g}{bits}",
        f"{result.tokens:,} tokens scored in {result.documents:,} documents",
        f"{'position':>23}  {'tokens':>13}  loss",
    ]
    for stretch in result.loss_by_position:
        lines.append(f"{f'{stretch.start:,} to {stretch.end:,}':>23}  {stretch.tokens:>13,}  {stretch.loss:.4f}")
    return "\n".join(lines)
