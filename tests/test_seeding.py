import pytest
import torch

from support.ranks import run_ranks


def draw(seed=None):
    return torch.rand(1, generator=None if seed is None else torch.Generator().manual_seed(seed)).item()


@pytest.fixture(scope="module")
def drawn():
    return draw()


def test_tests_and_fixtures_start_from_a_fixed_seed(drawn):
    assert drawn == draw() == draw(0)


def test_each_rank_starts_from_its_own():
    assert run_ranks(2, draw) == [draw(0), draw(1)]
