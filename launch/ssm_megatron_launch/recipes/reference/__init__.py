"""docs/reference/recipes.md and the JSON Schema for editors, both made from the schema."""

import json
from pathlib import Path

from ssm_megatron_launch.recipes.reference.json_schema import json_schema
from ssm_megatron_launch.recipes.reference.tables import key_tables

COMMAND = f"python -m {__name__}"
PAGE = Path("docs/reference/recipes.md")
_HEAD = f"""<!-- Written by `{COMMAND}`, from the docstrings under the fields. -->

# Recipe keys

[Train and resume](../training.md#write-a-recipe) shows how to write a recipe, and [File formats](files.md#recipes) how
its values may be spelled. On the command line, join a key to its sections with dots, as in `model.mamba2.groups=2`.

"""


def generated_files(checkout: Path) -> dict[Path, str]:
    """What each file should hold."""
    return {
        checkout / PAGE: _HEAD + key_tables(),
        checkout / "configs/recipe.schema.json": json.dumps(json_schema(), indent=2, allow_nan=False) + "\n",
    }
