"""A Transformer Engine that Megatron cannot use gives one message, or is left out where it is of no use."""

import importlib.metadata
import os
import subprocess
import sys

import pytest

from support import simulator
from support.runs import QUICK, run
from support.scripts import EXAMPLES

MEGATRON = importlib.metadata.version("megatron-core")
# Each entry point runs in a fork of one process that has done the imports that do not depend on it.
EACH_IN_A_FORK = """
import os, sys, torch._dynamo, transformer_engine.pytorch
from ssm_megatron_launch.cli import main
for entry in sys.argv[1:]:
    if os.fork():
        print("status", os.waitstatus_to_exitcode(os.wait()[1]), file=sys.stderr, flush=True)
        continue
    sys.argv = ["ssm-megatron", *entry.split()]
    exec(entry) if entry.startswith("import") else main()
    break
"""


@pytest.mark.each_megatron
@pytest.mark.skipif(MEGATRON.startswith("0.16"), reason="this Megatron imports beside Transformer Engine 2.9")
def test_every_entry_point_names_both_versions_and_what_fits(tmp_path):
    run(tmp_path / "stored", "training.steps=1")
    (tmp_path / "text.txt").write_text("some text")
    commands = [
        "train tiny-mamba2 parallel.tensor=2",
        "plan tiny-mamba2",
        "generate stored --prompt a",
        "evaluate stored --data text.txt",
        f"run {EXAMPLES / 'pretrain_stock.py'}",
    ]
    imports = ["import ssm_megatron.mcore", "import ssm_megatron_patches; ssm_megatron_patches.apply()"]
    words = [sys.executable, "-W", "ignore", "-c", EACH_IN_A_FORK, *commands, *imports]
    variables = os.environ | simulator.environment("cuda", transformer_engine="2.9.0")
    result = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
    message = f"megatron-core {MEGATRON} does not work with Transformer Engine 2.9.0"
    *endings, _ = result.stderr.replace("status 1\n", "status 2\n", len(imports)).split("status 2\n")
    assert len(endings) == len(commands) + len(imports), result.stderr
    for entry, shown in zip([*commands, *imports], endings, strict=True):
        assert shown.count(message) == 1 and "0.21 with 2.10" in shown, (entry, shown)
        assert (entry in imports and "VersionError" in shown) or "Traceback" not in shown, (entry, shown)


@pytest.mark.slow
def test_an_engine_without_its_compiled_part_is_left_out(tmp_path):
    """The package swallows that failure, so it imports, and Megatron takes it for whole."""
    (package := tmp_path / "transformer_engine").mkdir()
    (package / "__init__.py").write_text("")
    (package / "pytorch.py").write_text("raise ImportError('undefined symbol')")
    variables = os.environ | simulator.environment("cuda")
    variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    words = [sys.executable, "-m", "ssm_megatron", "train", "tiny-mamba2", *QUICK, "training.steps=1"]
    words += ["kernels.backend=torch", "output=run"]
    result = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "running without transformer_engine" in result.stderr, result.stderr
