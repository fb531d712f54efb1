from pathlib import Path

from ssm_megatron.settings.graft import GraftSettings
from ssm_megatron.settings.keys import all_keys
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.reference import COMMAND, generated_files

ROOT = Path(__file__).parents[2]


def test_reference_and_json_schema_are_current():
    files = generated_files(ROOT)
    assert [path.name for path, text in files.items() if path.read_text("utf-8") != text] == [], f"run {COMMAND}"
    page = files[ROOT / "docs/recipes.md"]
    for key in all_keys(Recipe):
        section, _, name = key.rpartition(".")
        table = page.partition(f"# `{section}`\n" if section else "# Top level\n")[2].partition("\n#")[0]
        assert f"\n| `{name}` |" in table or f"# `{key}`\n" in page, key


def test_every_setting_is_documented():
    page = (ROOT / "docs/grafting.md").read_text()
    assert [key for key in GraftSettings.model_fields if f"`{key}`" not in page] == []
