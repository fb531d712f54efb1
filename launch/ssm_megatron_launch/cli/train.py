import typer

from ssm_megatron_launch.cli.common import Overrides, RecipeArgument, stoppable


def train(recipe: RecipeArgument, overrides: Overrides = None) -> None:
    """Train a model, or resume its run.

    Under torchrun this joins the job. Otherwise it starts the local ranks that the recipe's layout needs.
    """
    with stoppable():
        from ssm_megatron_launch.train.launcher import launch_training

        raise typer.Exit(launch_training(recipe, overrides or []))
