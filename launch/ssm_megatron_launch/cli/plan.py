from typing import Annotated

import typer

from ssm_megatron_launch.cli.common import AsJson, Overrides, RecipeArgument


def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    devices: Annotated[int | None, typer.Option(help="Find the fastest layouts for this many devices.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="80GB", help="The memory of each device. By default 80GB, and in JSON any.")
    ] = None,
    top: Annotated[int | None, typer.Option(help="How many layouts to give. By default 5, and in JSON all.")] = None,
    tflops: Annotated[
        float | None, typer.Option(help="The TFLOP/s that a device keeps up. By default 400, and 50 in fp32.")
    ] = None,
    node_devices: Annotated[int | None, typer.Option(help="The devices in a node. By default 8.")] = None,
    network: Annotated[
        float | None, typer.Option(help="The GB/s that a device sends to other nodes. By default 40.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a recipe, and estimate its size, memory, traffic and time. It starts nothing."""
    from ssm_megatron_launch.planning import print_plan

    print_plan(
        recipe,
        overrides or [],
        devices,
        memory,
        as_json,
        top=top,
        tflops=tflops,
        node_devices=node_devices,
        network=network,
    )
