"""The generated pages are current, and the tables that are written by hand are complete."""

import importlib
import re
import runpy
import subprocess
import sys

import pytest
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


@pytest.mark.slow
def test_the_site_has_every_exported_name_and_the_guides_source(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    shown = set(re.findall(r'<h\d id="[\w.]+\.(\w+)"', (tmp_path / "reference/python.html").read_text()))
    for suffix in (".ops", ".mixers", ".parallel", ".mcore", "_patches", "_launch"):
        assert set(importlib.import_module(f"ssm_megatron{suffix}").__all__) - shown == set()
    assert "class MinGru(Mixer" in (tmp_path / "adding-a-layer.html").read_text()
