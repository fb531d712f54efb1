"""The torch backend where a pass takes several blocks, which the other tests' shapes are too small for."""

import pytest
import torch

from ssm_megatron import ops
from ssm_megatron.ops.backends.torch import blocks
from support.problems import assert_agree, conv_problem, selective_problem, ssd_problem

TORCH = ("torch", "cpu")


@pytest.mark.parametrize("documents", [None, [40, 3, 0, 21]], ids=["rows", "packed"])
def test_scan_and_convolution(monkeypatch, documents):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 3 * 4 * 8 * 8)  # three chunks
    ssd_problem(length=37, H=4, P=8, G=2, documents=documents, chunk_size=8).check(TORCH)
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 24)  # fewer tokens than the filter has taps
    conv_problem(length=37, C=8, documents=documents).check(TORCH)


@pytest.mark.parametrize("before_gate", [False, True])
def test_norm(monkeypatch, before_gate):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", 3 * 12)
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (7, 12), "weight": (12,), "z": (7, 12), "bias": (12,)}
    leaves = {name: torch.randn(shape, generator=generator, requires_grad=True) for name, shape in shapes.items()}
    dy = torch.randn(7, 12, generator=generator)

    def solve(backend):
        y = ops.gated_rms_norm(**leaves, group_size=4, norm_before_gate=before_gate, backend=backend)
        return dict(zip(["y", *leaves], [y, *torch.autograd.grad(y, list(leaves.values()), dy)], strict=True))

    assert_agree(solve("torch"), solve("reference"), 1e-4)


def test_selective_scan_keeps_no_more_states_than_the_size_of_x():
    problem = selective_problem(1, 256, 4, 1, 64, states=False)
    problem.check(TORCH)  # backward walks again from each kept state
    problem = problem.rounded(torch.float32)
    tensors = {name: t.requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage()) or t, lambda t: t):
        ops.selective_scan(**tensors, **problem.options, backend="torch")
    held = {storage.data_ptr(): storage.nbytes() for storage in saved}  # A is saved twice
    assert sum(held.values()) <= sum(t.nbytes for t in tensors.values()) + tensors["x"].nbytes
