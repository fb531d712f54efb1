"""Recipes: their schema, how they are read, and the layouts that they allow."""

from ssm_megatron_launch.recipes.loading import dump_recipe, load_recipe, shipped_recipes
from ssm_megatron_launch.recipes.schema import Recipe

__all__ = ["Recipe", "dump_recipe", "load_recipe", "shipped_recipes"]
