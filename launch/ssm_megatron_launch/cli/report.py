from typing import Annotated

import typer


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="A .png, .svg or .pdf.")] = "report.png",
) -> None:
    """Draw the loss, gradient norm and throughput of one or several runs."""
    from ssm_megatron_launch.monitoring.report import draw_report

    draw_report(runs, output)
    print(f"Wrote {output}")
