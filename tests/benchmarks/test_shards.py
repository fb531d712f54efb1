"""The benchmark of a resume over many shards. Its bytes do not depend on the machine, so they are checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.thorough
def test_a_trillion_tokens_resume_on_a_few_reads_of_each_shard():
    command = [sys.executable, "-m", "benchmarks.shards"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE, text=True)
    assert "Resuming from step 1 " in printed.stdout
    assert int(re.search(r"(\d+) MiB in", printed.stdout)[1]) < 200  # hashing 64 MiB of each would be 64,000
