from typing import Annotated

import typer

from ssm_megatron_launch.cli.common import Overrides, RecipeArgument, stoppable
from ssm_megatron_launch.cluster import save_timer


def launch(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    nnodes: Annotated[str, typer.Option(metavar="N|MIN:MAX", help="The number of nodes.")] = "1",
    nproc_per_node: Annotated[
        int | None, typer.Option(min=1, help="Ranks here. By default one for each device.")
    ] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="From 0. Without it the rendezvous is elastic.")] = None,
    rdzv_endpoint: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where the nodes meet: node 0 if numbered. Port 29500 by default."),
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
    with stoppable():
        from ssm_megatron import platforms
        from ssm_megatron_launch.cluster.nodes import Nodes
        from ssm_megatron_launch.train.launcher import launch_node

        nodes = Nodes.parse(
            nnodes,
            node_rank,
            rdzv_endpoint,
            ranks_each=nproc_per_node or platforms.current().device_count(),
            job_id=rdzv_id,
            own_address=local_addr,
            restarts=max_restarts,
        )
        raise typer.Exit(launch_node(recipe, overrides or [], nodes))
