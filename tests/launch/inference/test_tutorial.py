import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.runs import metrics

DOCS = Path(__file__).parents[3] / "docs"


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
