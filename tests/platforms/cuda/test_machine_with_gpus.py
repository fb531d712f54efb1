"""The test suite itself, on a machine that has GPUs and Transformer Engine. The simulator plays that machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import simulator

TESTS = Path(__file__).parents[2]
SUITE = """
import os, pytest, torch
from support.ranks import run_ranks

def test_trains_on_cpu_ranks(tmp_path):
    from support.runs import run
    assert not torch.cuda.is_available() and os.environ["TRITON_INTERPRET"] == "1"
    assert len(run(tmp_path, "training.steps=1", "parallel.tensor=2")) == 1

@pytest.mark.gpu
def test_has_the_gpus():
    assert torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ

@pytest.mark.gpu
def test_fails_on_a_gpu():
    assert torch.ones(1, device="cuda").item() == 2

@pytest.mark.gpu
def test_crashes_on_a_gpu():
    os._exit(3)
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_one_run_holds_the_tests_for_the_cpu_and_those_for_a_gpu(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_suite.py").write_text(SUITE)
    variables = os.environ | simulator.environment("cuda", transformer_engine=True)
    variables = {name: v for name, v in variables.items() if name not in ("TRITON_INTERPRET", "TESTS_HIDDEN_FROM_GPUS")}
    words = [sys.executable, "-m", "pytest", "--junitxml=results.xml"]
    result = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
    cases = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    outcomes = {case.get("name"): " ".join(part.text for part in case) for case in cases}
    assert outcomes.pop("test_trains_on_cpu_ranks") == outcomes.pop("test_has_the_gpus") == "", result.stdout
    assert "assert 1.0 == 2" in outcomes.pop("test_fails_on_a_gpu")
    assert "ended with status 3" in outcomes.pop("test_crashes_on_a_gpu")
    assert not outcomes and result.returncode == 1
