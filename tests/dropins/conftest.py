import pytest
import torch

from support import original_mamba


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def original(monkeypatch):
    """The modules of mamba-ssm, by the last part of their names."""
    pytest.importorskip("transformers")
    return original_mamba.use_references(monkeypatch)
