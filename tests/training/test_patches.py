import pkgutil
import subprocess
import sys

import pytest
import torch

import ssm_megatron_patches as patches
from ssm_megatron import ops
from ssm_megatron_patches.registry import Patch, install


def test_importing_patches_nothing():
    program = (
        "import torch; zeros = torch.zeros; import ssm_megatron_patches as p; print(p.status(), torch.zeros is zeros)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] True\n"


def test_undo_restores_every_original():
    with patches.apply("reference"):
        added, *targets = sorted(
            (entry.target for entry in patches.status()), key=lambda name: "te_general" not in name
        )
        assert pkgutil.resolve_name(added) is None
        patched = [pkgutil.resolve_name(target) for target in targets]
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(added)
    originals = [pkgutil.resolve_name(target) for target in targets]
    assert not any(a is b for a, b in zip(patched, originals, strict=True))
    assert "type" not in vars(torch.Tensor)

    outer, inner = patches.apply("reference"), patches.apply()
    outer.undo()
    outer.undo()
    assert torch.zeros(1, device="cuda").device.type == "cpu"
    inner.undo()
    assert patches.status() == []
    assert all(pkgutil.resolve_name(target) is original for target, original in zip(targets, originals, strict=True))


def test_torch_still_sees_no_cuda():
    with patches.apply():
        assert not torch.cuda.is_available()
        assert torch.ones(1).type() == "torch.FloatTensor"
        with torch.device("meta"):
            assert torch.ones(1).is_meta


def test_backend_stands_in_for_auto():
    with patches.apply("triton"):
        with pytest.raises(ops.BackendError, match="the triton backend"):
            ops.gated_rms_norm(*torch.ones(2, 3, dtype=torch.float64))
        with pytest.raises(patches.PatchError, match="already patched because the backend is triton"):
            patches.apply("torch")


def test_a_missing_target_applies_nothing():
    zeros = torch.zeros
    with pytest.raises(patches.PatchError, match=r"torch:no_such_name"):
        install([Patch("torch:zeros", lambda _: None, "test"), Patch("torch:no_such_name", lambda _: None, "test")])
    assert torch.zeros is zeros
