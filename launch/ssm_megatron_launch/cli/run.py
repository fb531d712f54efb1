from typing import Annotated

import typer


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
