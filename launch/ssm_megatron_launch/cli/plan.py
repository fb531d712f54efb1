from typing import Annotated

import typer

from ssm_megatron_launch.cli.common import AsJson, Overrides, RecipeArgument


def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(help="List the layouts that fit this many devices.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="80GB", help="The memory of each device.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a recipe, and estimate its size, memory, traffic and FLOPs. It starts nothing."""
    from ssm_megatron_launch.planning import print_plan

    print_plan(recipe, overrides or [], devices, memory, as_json)
