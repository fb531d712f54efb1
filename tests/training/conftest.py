import argparse
import json
import os
from pathlib import Path

import pytest
import torch


def pytest_runtest_setup(item):
    # These tests start more ranks than most machines have GPUs.
    if torch.cuda.is_available() and not item.get_closest_marker("gpu"):
        pytest.skip("runs on the CPU; hide the GPUs with CUDA_VISIBLE_DEVICES=")


@pytest.fixture(scope="session")
def short_documents(tmp_path_factory):
    """Real text, a line of Python to a document."""
    path = tmp_path_factory.mktemp("corpus") / "lines.jsonl"
    lines = Path(argparse.__file__).read_text().splitlines()
    path.write_text("".join(json.dumps({"text": line.strip()}) + os.linesep for line in lines))
    return path
