"""The generated pages are current, and the tables that are written by hand are complete."""

import runpy

from pages import DOCS, ROOT

from ssm_megatron.settings.graft import GraftSettings
from ssm_megatron.settings.keys import all_keys
from ssm_megatron_launch.recipes import Recipe, shipped_recipes
from ssm_megatron_launch.recipes.reference import COMMAND, PAGE, generated_files


def test_reference_and_json_schema_are_current():
    files = generated_files(ROOT)
    assert [path.name for path, text in files.items() if path.read_text("utf-8") != text] == [], f"run {COMMAND}"
    page = files[ROOT / PAGE]
    for key in all_keys(Recipe):
        section, _, name = key.rpartition(".")
        table = page.partition(f"# `{section}`\n" if section else "# Top level\n")[2].partition("\n#")[0]
        assert f"\n| `{name}` |" in table or f"# `{key}`\n" in page, key


def test_every_setting_is_documented():
    page = (DOCS / "grafting.md").read_text()
    assert [key for key in GraftSettings.model_fields if f"`{key}`" not in page] == []


def test_the_page_of_commands_is_current():
    script = runpy.run_path(str(DOCS / "reference/commands.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/reference/commands.py"


def test_every_shipped_recipe_is_listed():
    page = (DOCS / "training.md").read_text()
    assert [name for name in shipped_recipes() if f"`{name}`" not in page] == []
