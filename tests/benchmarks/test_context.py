"""Rehearses the context-parallel benchmarks. Bytes are counted at the real shape even then, so their targets hold."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import figures


@pytest.mark.slow
@pytest.mark.thorough
def test_the_section_runs_and_sends_far_fewer_bytes_than_stock_megatron(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "context", "--toy", "--here", "--output", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    found = figures.read(tmp_path / "context.jsonl")
    assert all(figure.ours > 0 for figure in found)

    sent = {(figure.series, figure.x): figure for figure in found if figure.name.startswith("Bytes")}
    for layout in ("zigzag", "contiguous"):
        short, long = sent[layout, 8192], sent[layout, 32768]
        assert short.ratio >= 25
        assert long.ratio >= 100
        assert short.ours == long.ours
    # Stock trades z, x, B, C, dt and y in bfloat16, keeps an eighth, and does so again in backward.
    assert sent["zigzag", 8192].theirs * 2**20 == 8192 * (3 * 8192 + 2 * 1024 + 128) * 2 * 7 / 8 * 2
