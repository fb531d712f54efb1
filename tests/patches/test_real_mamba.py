"""`apply` with the real mamba-ssm installed, but for its compiled extension, and without causal-conv1d."""

import importlib
import sys
import types

import pytest
import torch

import ssm_megatron_patches as patches
from ssm_megatron.dropins import MODULES, conv
from support import original_mamba
from support.problems import assert_agree

pytestmark = [pytest.mark.each_megatron, pytest.mark.slow]


def is_ours(value):
    return value.__module__.startswith("ssm_megatron.dropins")


def test_every_served_name_can_be_imported_without_the_real_packages():
    with patches.apply():
        for name, members in MODULES.items():
            assert vars(importlib.import_module(name)).items() >= members.items()
        with pytest.raises(ImportError):
            from mamba_ssm.ops.triton import ssd_bmm  # noqa: F401
        from megatron.core.ssm import mamba_mixer

        assert mamba_mixer.RMSNormGated is MODULES["mamba_ssm.ops.triton.layernorm_gated"]["RMSNorm"]


@pytest.fixture
def real(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(original_mamba.folder())
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    yield importlib.import_module("mamba_ssm")
    for name in [name for name in sys.modules if name.partition(".")[0] == "mamba_ssm"]:
        del sys.modules[name]


def test_always_serves_ours_and_leaves_the_rest_of_the_real_package(real):
    before = {name: dict(vars(module)) for name, module in sys.modules.items() if name.startswith("mamba_ssm")}
    options = {"ssm_cfg": {"layer": "Mamba2", "headdim": 4, "d_state": 4}, "d_model": 8, "n_layer": 1, "vocab_size": 8}
    earlier = real.MambaLMHeadModel(real.models.config_mamba.MambaConfig(**options))
    with patches.apply(drop_ins="always"):
        for name, names in before.items():
            assert {key for key in names if not key.startswith("__")} <= vars(importlib.import_module(name)).keys()
        from mamba_ssm import Mamba, Mamba3, MambaLMHeadModel
        from mamba_ssm.modules.mamba2_simple import Mamba2Simple
        from mamba_ssm.modules.ssd_minimal import mamba_chunk_scan_combined

        assert all(map(is_ours, [Mamba, MambaLMHeadModel, mamba_chunk_scan_combined]))
        assert Mamba3 is real.Mamba3 and not is_ours(Mamba2Simple)
        assert Mamba2Simple(8, headdim=4, d_state=4)(torch.randn(1, 5, 8)).isfinite().all()

        ours, tokens = MambaLMHeadModel(earlier.config), torch.randint(8, (2, 5))
        ours.load_state_dict(earlier.state_dict())
        assert_agree({0: earlier(tokens).logits}, {0: ours(tokens).logits}, 1e-5)  # it now runs on our kernels
        assert torch.equal(earlier.generate(tokens, 8), ours.generate(tokens, 8))
    for name, names in before.items():
        assert all(vars(sys.modules[name])[key] is value for key, value in names.items()), name


@pytest.mark.skipif(torch.cuda.is_available(), reason="the original's kernels take CPU tensors only there")
def test_the_real_fused_mixer_trains_on_our_convolution(real):
    original_mamba.allow_cpu_tensors([m for name, m in sys.modules.items() if name.startswith("mamba_ssm.ops.triton.")])
    # With one head, a gradient of D is a single sum, whose terms can cancel to little more than their rounding.
    mixers = [kind(8, d_state=4, headdim=8, chunk_size=16) for kind in (real.Mamba2, MODULES["mamba_ssm"]["Mamba2"])]
    mixers[1].load_state_dict(mixers[0].state_dict())
    x = torch.randn(1, 7, 8)
    with patches.apply():
        assert sys.modules["mamba_ssm"] is real
        assert real.modules.mamba2.causal_conv1d_varlen_states is conv.causal_conv1d_varlen_states
        for mixer in mixers:
            mixer(x).sin().sum().backward()
    assert real.modules.mamba2.causal_conv1d_fn is None
    assert_agree(*({key: p.grad for key, p in mixer.named_parameters()} for mixer in mixers), 1e-4)


def test_an_older_package_that_calls_the_extension_gets_ours(monkeypatch):
    for name in "mamba_ssm", "mamba_ssm.scan":
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(__file__="real.py", causal_conv1d_fn=None, causal_conv1d_cuda=None)
    with patches.apply():
        assert module.causal_conv1d_cuda.causal_conv1d_bwd is conv.causal_conv1d_bwd_function
    assert module.causal_conv1d_cuda is None
