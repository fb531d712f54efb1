"""The `ssm-megatron` command."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from ssm_megatron_launch.cluster import exits, save_timer, signals, streams
from ssm_megatron_launch.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_NOTICES = {
    "torch.utils.cpp_extension": "No CUDA runtime",
    "megatron.core.optimizer.distrib_optimizer": "without metadata['checkpoint_version']",  # only for flat formats
    "megatron.core.distributed.distributed_data_parallel": "full_param_layout not provided",
}

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings over the recipe's; the later wins.")
]


@app.callback()
def _commands() -> None:
    """Pretrain state-space models on megatron-core."""


@app.command()
def train(recipe: RecipeArgument, overrides: Overrides = None) -> None:
    """Train a model, or resume its run.

    Under torchrun this joins the job. Otherwise it starts the local ranks that the recipe's layout needs.
    """
    with _stoppable():
        from ssm_megatron_launch.train.launcher import launch_training  # --help should not wait for torch

        raise typer.Exit(launch_training(recipe, overrides or []))


@app.command()
def launch(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    nnodes: Annotated[str, typer.Option(metavar="N|MIN:MAX", help="The number of nodes.")] = "1",
    nproc_per_node: Annotated[
        int | None, typer.Option(min=1, help="Ranks here. By default one for each device.")
    ] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="From 0. Without it the rendezvous is elastic.")] = None,
    rdzv_endpoint: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Where the nodes meet: on node 0, if they have ranks.")
    ] = None,
    rdzv_id: Annotated[str, typer.Option(help="The job's name, the same on every node.")] = "ssm-megatron",
    local_addr: Annotated[str | None, typer.Option(help="Where other nodes reach this one, if elastic.")] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="How often to start again after a failure.")] = 0,
    save_minutes: Annotated[float | None, typer.Option(help="Also save when the last checkpoint is this old.")] = None,
) -> None:
    """Start one node's ranks of a training job. Run it on every node.

    This is torchrun's agent, but it lets a signal end in a checkpoint, and exits with the ranks' own status.
    """
    if save_minutes is not None:
        save_timer.ask_ranks_to_save_every(save_minutes)
    with _stoppable():
        from ssm_megatron_launch.cluster.nodes import Nodes
        from ssm_megatron_launch.train.launcher import default_ranks, launch_node

        nodes = Nodes.parse(
            nnodes,
            node_rank,
            rdzv_endpoint,
            ranks_each=nproc_per_node or default_ranks(),
            job_id=rdzv_id,
            own_address=local_addr,
            restarts=max_restarts,
        )
        raise typer.Exit(launch_node(recipe, overrides or [], nodes))


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Until training takes over the signals, they end the command with the status that asks for a requeue."""
    if "RANK" in os.environ:
        signals.ignore_stop_signals()  # restored at the end, when torchrun signals the ranks that are still exiting
    streams.outlive_readers()
    with signals.handling_stop_signals(signals.raise_stopped):
        try:
            yield
        except signals.Stopped as stop:
            if os.environ.get("RANK", "0") == "0":
                exits.say(str(stop))
            raise typer.Exit(exits.STOPPED) from None


@app.command()
def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(help="List the layouts that fit this many devices.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="80GB", help="The memory of each device.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check a recipe, and estimate its size, memory, traffic and FLOPs. It starts nothing."""
    from ssm_megatron_launch.planning import print_plan

    print_plan(recipe, overrides or [], devices, memory, as_json)


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = "report.png",
) -> None:
    """Draw the loss, gradient norm and throughput of one or several runs."""
    from ssm_megatron_launch.monitoring.report import draw_report

    draw_report(runs, output)
    print(f"Wrote {output}")


@app.command()
def prepare(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Text, JSONL or FASTA files, also gzipped.")],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json, or a Hugging Face name.")] = "bytes",
    eod_token: Annotated[str | None, typer.Option(help="Ends each document. By default the tokenizer's own.")] = None,
    text_key: Annotated[str, typer.Option(help="The key of a JSONL line that holds its text.")] = "text",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
) -> None:
    """Tokenize raw files into Megatron's .bin/.idx."""
    from ssm_megatron_launch.data import corpus, preparation
    from ssm_megatron_launch.recipes import tokenizers
    from ssm_megatron_patches.optional import hide_broken_packages

    hide_broken_packages(needs_transformer_engine=False)
    files = [path for name in inputs for path in corpus.raw_files(name)]
    ends = preparation.prepare(files, output, tokenizers.load_tokenizer(tokenizer, eod_token), text_key, overwrite)
    print(f"Wrote {ends[-1]:,} tokens in {len(ends):,} documents to {output}.bin and {output}.idx")
    if len(ends) == 1:
        print("Validation takes whole documents, so train on this one with data.validation_fraction=0")


Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, a checkpoint in one, or a converted model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TensorRanks = Annotated[int | None, typer.Option(help="Ranks that share the weights. Under torchrun, by default all.")]
ContextRanks = Annotated[int, typer.Option(help="Ranks that share long inputs.")]
BackendOption = Annotated[str, typer.Option(help="auto, triton, npu, torch or reference.")]
NpuOption = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A switch of the npu backend.")]
PrecisionOption = Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. By default the model's; fp32 on a CPU.")]


@app.command()
def generate(
    run: Run,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="1,2,3", help="The prompt as token ids.")] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A prompt on each line; or JSONL or FASTA.")
    ] = None,
    max_new_tokens: int = 100,
    temperature: Annotated[float | None, typer.Option(help="By default 0, or 1 with --top-k or --top-p.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop_tokens: Annotated[
        str | None, typer.Option(metavar="1,2", help="By default the end of a document; '' for none.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Prompts under way at once.")] = 16,
    prefill_tokens: Annotated[int, typer.Option(help="Prompt tokens in one call, on each context rank.")] = 4096,
    as_json: AsJson = False,
    tensor_parallel: TensorRanks = None,
    context_parallel: ContextRanks = 1,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    npu: NpuOption = None,
) -> None:
    """Continue one prompt or many, printing the text as it comes."""
    from ssm_megatron_launch.cli import inference as commands

    settings = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
    }
    settings |= {"batch_size": batch_size, "prefill_tokens": prefill_tokens}
    where = commands.Where(run, tensor_parallel, context_parallel, backend, precision, npu or [])
    raise typer.Exit(commands.generate(where, prompt, tokens, prompts, stop_tokens, settings, as_json))


@app.command()
def evaluate(
    run: Run,
    data: Annotated[str, typer.Option(metavar="FILE", help="Text, JSONL or FASTA, or a .bin/.idx prefix.")],
    window: Annotated[int | None, typer.Option(help="Start from an empty state after this many tokens.")] = None,
    piece_tokens: Annotated[int, typer.Option(help="Tokens in one call, on each context rank.")] = 4096,
    text_key: Annotated[str, typer.Option(help="The key of a JSONL line that holds its text.")] = "text",
    as_json: AsJson = False,
    tensor_parallel: TensorRanks = None,
    context_parallel: ContextRanks = 1,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    npu: NpuOption = None,
) -> None:
    """Give the loss, perplexity and bits per byte of documents of any length, and the loss by position."""
    from ssm_megatron_launch.cli import inference as commands

    where = commands.Where(run, tensor_parallel, context_parallel, backend, precision, npu or [])
    options = {"window": window, "piece_tokens": piece_tokens, "text_key": text_key}
    raise typer.Exit(commands.evaluate(where, data, options, as_json))


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A folder that does not exist yet.")],
    to: Annotated[Literal["megatron", "hf"], typer.Option(help="Our format, or transformers'.")],
    family: Annotated[str | None, typer.Option(help="The model family, where it cannot be told.")] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help="The settings of a bare state dict.")] = None,
) -> None:
    """Move a checkpoint into our format, or out to transformers'."""
    from ssm_megatron_launch import conversion

    conversion.convert(source, target, to, family=family, config=config)
    print(f"Wrote {target}")


@app.command()
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that trains with Megatron.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
) -> None:
    """Run an existing Megatron script with our mixers, context parallelism and kernels.

    Among the script's arguments, --ssm-config FILE, --ssm-backend NAME and --ssm-set KEY=VALUE give our settings.
    MindSpeed-LLM's Mamba flags are taken too.
    """
    from ssm_megatron_launch.train.script import run_script

    run_script(script, arguments or [])


@app.command()
def doctor(
    backend: Annotated[str, typer.Option(help="The backend to check.")] = "auto",
    npu: NpuOption = None,
) -> None:
    """Report versions, devices and backends, and check every operator against the reference.

    Under torchrun it also checks the collectives. The status is 1 if a check fails.
    """
    from ssm_megatron_launch.doctor import examine

    raise typer.Exit(examine(backend, npu or []))


def _hide_notices() -> None:
    """Megatron announces each optional package that it lacks, and its own deprecations, on every rank."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|ssm_megatron")
    for logger, notice in _NOTICES.items():
        logging.getLogger(logger).addFilter(lambda record, notice=notice: notice not in record.getMessage())  # type: ignore[misc]


def main() -> None:
    try:
        # A script's arguments, warnings and exceptions are its own, and typer would reinterpret some.
        if len(sys.argv) > 2 and sys.argv[1] == "run" and sys.argv[2] != "--help":
            run(sys.argv[2], sys.argv[3:])
            return
        _hide_notices()
        app(prog_name="ssm-megatron")
    except RuntimeError as error:
        if "Failed to load the backend extension" not in str(error):
            raise
        # Raised by `import torch` where torch-npu is installed and CANN is not found.
        print(f"error: {error} The cause: {error.__cause__}", file=sys.stderr)
        sys.exit(2)
    except UserError as error:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            from ssm_megatron_launch.cluster.failures import show_mistake_once

            show_mistake_once(error)
        else:
            print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
