"""Rehearses the simulation of a large job. Its bytes are exact even then, and no time is asserted."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import figures


@pytest.mark.slow
@pytest.mark.each_megatron(thorough=True)
def test_a_rank_holds_and_sends_no_more_in_a_larger_job(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "scale", "--toy", "--here", "--output", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    found = {figure.name.removeprefix("Simulated "): figure for figure in figures.read(tmp_path / "scale.jsonl")}
    assert found["sent at the start"].ratio == pytest.approx(1, abs=0.002)
    assert found["sent in a step"].met and found["device memory"].met
    assert found["share of a checkpoint"].ratio == pytest.approx(1 / 8, rel=0.1)
    assert found["device memory, as planned"].ours == pytest.approx(found["device memory"].ours, rel=0.05)
