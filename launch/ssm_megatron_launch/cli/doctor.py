from typing import Annotated

import typer

from ssm_megatron_launch.cli.common import NpuOption


def doctor(
    backend: Annotated[str, typer.Option(help="The backend to check.")] = "auto",
    npu: NpuOption = None,
) -> None:
    """Report versions, devices and backends, and check every operator against the reference.

    Under torchrun it also checks the collectives. The status is 1 if a check fails.
    """
    from ssm_megatron_launch.doctor import examine

    raise typer.Exit(examine(backend, npu or []))
