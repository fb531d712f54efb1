import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from ssm_megatron_launch import load_model
from support.runs import metrics, run

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(block, {})
        else:
            printed += subprocess.check_output(["bash", "-eo", "pipefail", "-c", block], text=True, timeout=400)
    assert "TP2 x CP2" in printed
    held_out = float(re.search(r"^loss (\S+)  perplexity", printed, re.MULTILINE)[1])
    assert held_out < metrics("longer")[0]["loss"] - 1
    for name in ("config", "generation_config"):  # the ids are now those of bytes, and not the published model's
        ids = json.loads(Path(f"exported/{name}.json").read_text())
        assert (ids["bos_token_id"], ids["eos_token_id"], ids["pad_token_id"]) == (None, 255, None)


def test_the_documented_python_runs(tmp_path, monkeypatch):
    run(recurrent := tmp_path / "run", "training.steps=2")
    page = (DOCS / "using.md").read_text().replace("runs/tiny-mamba2", str(recurrent))
    whole, cached = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("held-out.txt").write_text("import os")
    exec(whole, {})
    with load_model(recurrent) as model:
        exec(cached, names := {"model": model})
        torch.testing.assert_close(names["logits"][0], model([5, 6, 7, 8])[-1], rtol=1e-4, atol=1e-4)
