import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.runs import QUICK

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_wheel_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("ssm_megatron-*-py3-none-any.whl")
    packages = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packages == {"ssm_megatron", "ssm_megatron_launch", "ssm_megatron_patches", "ssm_megatron_recipes"}

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    schema = "recipe.schema.json"
    assert (site / "ssm_megatron_recipes" / schema).read_bytes() == (ROOT / "configs" / schema).read_bytes()
    recipe = site / "ssm_megatron_recipes/tiny-mamba2.yaml"
    recipe.write_text(recipe.read_text() + "output: from-the-wheel\n")
    train = [site / "bin/ssm-megatron", "train", "tiny-mamba2", *QUICK, "training.steps=1"]
    subprocess.run(train, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True, timeout=300)
    assert (tmp_path / "from-the-wheel/checkpoints/step-00000001").is_dir()
