"""A plan as text."""

from collections.abc import Iterator
from typing import Any

from ssm_megatron_launch.monitoring.units import format_bytes, format_flops, format_table
from ssm_megatron_launch.planning.layouts import USABLE, fits
from ssm_megatron_launch.recipes import Recipe

_MODES = {"without_recompute": "no", "with_recompute": "yes"}
_BACKENDS = {"auto": "a GPU's kernels", "triton": "the Triton kernels", "torch": "the torch backend"}


def describe(plan: dict[str, Any], recipe: Recipe) -> str:
    sections = [
        _summary(plan, recipe),
        [_by_stage(f"Memory on each rank, with {_BACKENDS[plan['backend']]} (* as in the recipe)", plan, "memory")],
        [_by_stage("Sent by each rank in a step", plan, "traffic")] if recipe.parallel.ranks > 1 else [],
        list(_assumptions(recipe)),
        list(_layouts(plan)) if "layouts" in plan else [],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _summary(plan: dict[str, Any], recipe: Recipe) -> list[str]:
    tokens, training = plan["tokens"], recipe.training
    flops = {span: format_flops(count) for span, count in plan["flops"].items()}
    sizes = "TP{tensor} x CP{context} x PP{pipeline} x DP{data}".format(**plan)
    batches = f"{plan['micro_batches']:,} x {training.micro_batch_size:,} x {recipe.data.sequence_length:,}"
    rows = {
        "Parameters": f"{plan['parameters']:,} in {training.precision}, over {len(recipe.model.layers)} layers",
        "Layout": sizes + (", sequence parallel" if plan["sequence"] and plan["tensor"] > 1 else ""),
        "Tokens": f"{tokens['step']:,} a step, {tokens['run']:,} in {training.steps:,} steps",
        "Batches": f"{batches} (micro-batches of a replica x rows x length)",
        "FLOPs": f"{flops['token']} a token, {flops['step']} a step, {flops['run']} in all",
        "Memory": f"{format_bytes(plan['memory'])} on the fullest rank",
    }
    if memory := plan.get("device_memory"):
        rows["Memory"] += f", which {'fits' if fits(plan['memory'], memory) else 'does not fit'} {format_bytes(memory)}"
    return [f"{name:<12}{value}" for name, value in rows.items()]


def _by_stage(title: str, plan: dict[str, Any], figure: str) -> str:
    rows = [["stage", "recompute", *plan["stages"][0]["with_recompute"][figure]]]
    for mode, label in _MODES.items():
        mark = "* " if plan["recompute"] == (mode == "with_recompute") else ""
        for index, stage in enumerate(plan["stages"]):
            sizes = (format_bytes(size) if size else "-" for size in stage[mode][figure].values())
            rows.append([str(index), mark + label, *sizes])
    return format_table(title, rows, str.rjust)


def _assumptions(recipe: Recipe) -> Iterator[str]:
    if recipe.data.pack:
        yield "Each packed sample is taken for one document. More documents need more states."
    if "moe" in recipe.model.layers:
        yield "Tokens are taken to be spread evenly over the experts."
    if recipe.kernels.transformer_engine:
        yield "Transformer Engine's own buffers and traffic are not modelled."


def _layouts(plan: dict[str, Any]) -> Iterator[str]:
    layouts, too_large, memory = plan["layouts"], plan["too_large"], plan["device_memory"]
    devices = f"{plan['devices']:,} device{'s' if plan['devices'] > 1 else ''}"
    room = f" of {format_bytes(memory)} ({USABLE:.0%} usable)" if memory else ""
    if not layouts and not too_large:
        yield f"No layout uses {devices}: no parallel sizes with that product divide the model, length and batch."
        return
    if not layouts:
        yield f"No layout fits {devices}{room}. The smallest needs {format_bytes(too_large[0]['memory'])}:"
        yield "  " + " ".join(too_large[0]["overrides"])
        return
    rows = [["TP", "CP", "PP", "DP", "sequence", "micro-batch", "recompute", "memory", "cost"]]
    for layout in layouts:
        keys = ("tensor", "context", "pipeline", "data", "sequence", "micro_batch_size", "recompute")
        rows.append([*(_cell(layout[key]) for key in keys), format_bytes(layout["memory"]), f"{layout['cost']:.2f}"])
    yield format_table(f"Layouts for {devices}{room}, most promising first", rows, str.rjust)
    yield "The cost is a rough step time, over that of the arithmetic alone. To use the first:"
    yield "  " + " ".join(layouts[0]["overrides"])


def _cell(value: int | bool) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
