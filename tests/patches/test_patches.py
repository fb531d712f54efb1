import abc
import argparse
import importlib.util
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from megatron.core import utils
from megatron.core.ssm import mamba_mixer

import ssm_megatron_patches as patches
from ssm_megatron import ops
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.versions import StockStack
from ssm_megatron.ops import dispatch
from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.deferred import install_with_deferred
from ssm_megatron_patches.devices.meta import adapt_to_meta
from ssm_megatron_patches.registry import install

pytestmark = pytest.mark.each_megatron


@pytest.mark.slow
def test_importing_patches_nothing():
    program = (
        "import torch; zeros = torch.zeros; import ssm_megatron_patches as p; print(p.status(), torch.zeros is zeros)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] True\n"


EVERYTHING = {"backend": "reference", "context_layout": "contiguous", "flags": ["--mamba-expand", "2"]}


def namespaces():
    """Every name in every module and in its classes, but for those that importing a submodule adds."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("megatron", "ssm_megatron.", "torch", "argparse", "mamba_ssm", "causal_conv1d")):
            for name, value in list(vars(module).items()):
                found[module_name, name] = value
                if type(value) in (type, abc.ABCMeta, type(torch.Tensor)):
                    found |= {(module_name, name, member): item for member, item in vars(value).items()}
    default = found.pop((dispatch.__name__, "_default"))  # its setter makes a new tuple, of the same objects
    found |= {(dispatch.__name__, "_default", field): value for field, value in default._asdict().items()}
    return {key: value for key, value in found.items() if key[1] != "__warningregistry__"}


def test_undo_restores_every_original():
    patches.apply(**EVERYTHING).undo()  # does the imports
    before = namespaces()
    with patches.apply(**EVERYTHING):
        targets = [entry.target for entry in patches.status()]
        assert all(entry.reason for entry in patches.status())
        during = namespaces()
    after = namespaces()
    assert len([key for key in during if during[key] is not before.get(key, during)]) >= len(targets) - 3 > 50
    assert after.keys() == before.keys()
    assert [key for key in before if after[key] is not before[key]] == []
    assert "type" not in vars(torch.Tensor)
    assert patches.status() == []


def test_patches_stay_until_the_last_handle_is_undone():
    original = torch.zeros
    outer, inner = patches.apply("reference"), patches.apply()
    outer.undo()
    outer.undo()
    assert torch.zeros(1, device="cuda").device.type == "cpu"
    inner.undo()
    assert patches.status() == []
    assert torch.zeros is original


def test_applying_twice_wraps_once():
    with patches.apply(layers={0: "hyena"}):
        once = StockStack.__init__
        with patches.apply(layers={0: "hyena"}):
            assert StockStack.__init__ is once
        with pytest.raises(patches.PatchError, match="already patched with other settings"):
            patches.apply()
        for settings in ({"graft": False}, {"layers": {0: "hyena"}, "drop_ins": "never"}):
            with pytest.raises(patches.PatchError, match="an earlier apply"):
                patches.apply(**settings)


def imported(monkeypatch, name, source):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(source, vars(module))
    return module


def test_names_imported_with_from_are_reached(monkeypatch):
    line = "from megatron.core.utils import get_batch_on_this_cp_rank as deal"
    original, early = utils.get_batch_on_this_cp_rank, imported(monkeypatch, "early", line)
    with patches.apply(context_layout="contiguous"):
        late = imported(monkeypatch, "late", line)
        assert early.deal is late.deal is utils.get_batch_on_this_cp_rank is not original
    assert early.deal is late.deal is original


def test_a_patch_can_wait_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("def answer():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    finders, waiting = list(sys.meta_path), Patch("imported_later:answer", lambda _: lambda: 2, "test", on_import=True)
    with install_with_deferred([waiting], allow_clashes=True):
        assert "imported_later" not in sys.modules
        module = importlib.import_module("imported_later")
        assert module.answer() == 2
    assert (module.answer(), sys.meta_path) == (1, finders)
    with patches.apply():
        assert "megatron.training" not in sys.modules


def test_drop_ins_fill_in_for_absent_packages():
    with patches.apply():
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        assert mamba_chunk_scan_combined is mamba_mixer.mamba_chunk_scan_combined
        assert importlib.util.find_spec("causal_conv1d")
        assert utils.is_mamba_min_version("2.2.6")
    assert not mamba_mixer.HAVE_MAMBA_SSM
    with patches.apply(drop_ins="never"), pytest.raises(ImportError):
        import mamba_ssm  # noqa: F401


def test_an_installed_package_is_replaced_only_on_request(monkeypatch):
    real = imported(monkeypatch, "causal_conv1d", "__file__ = 'real.py'\ndef causal_conv1d_fn(): ...")
    user = imported(monkeypatch, "user", "import causal_conv1d\nfrom causal_conv1d import causal_conv1d_fn")
    theirs = real.causal_conv1d_fn
    with patches.apply():
        assert sys.modules["causal_conv1d"] is real
    with patches.apply(drop_ins="always"):
        assert user.causal_conv1d_fn is user.causal_conv1d.causal_conv1d_fn is mamba_mixer.causal_conv1d_fn
        assert user.causal_conv1d_fn.__module__.startswith("ssm_megatron.")
    assert (sys.modules["causal_conv1d"], user.causal_conv1d, user.causal_conv1d_fn) == (real, real, theirs)


@pytest.mark.parametrize(("kind", "method"), [(StockStack, "__init__"), (mamba_mixer.MambaMixer, "forward")])
def test_a_clash_is_reported(kind, method, monkeypatch):
    source = "import functools\ndef wrap(f):\n    return functools.wraps(f)(lambda *a, **k: f(*a, **k))"
    theirs = imported(monkeypatch, "other_patcher", source).wrap(getattr(kind, method))
    monkeypatch.setattr(kind, method, theirs)
    message = f"{kind.__name__}.{method} is (also )?patched by other_patcher"
    with pytest.raises(patches.PatchError, match=message):
        patches.apply(on_clash="error")
    assert patches.status() == []
    with pytest.warns(patches.PatchWarning, match=message), patches.apply() as handle:
        assert len(handle.clashes) == 1
    assert getattr(kind, method) is theirs


def test_patches_that_mindspeed_has_only_registered_clash_too(monkeypatch):
    planned = {"megatron.core.ssm.mamba_mixer.MambaMixer.__init__": None}
    imported(monkeypatch, "mindspeed.patch_utils", f"class MindSpeedPatchesManager:\n    patches_info = {planned}")
    with pytest.raises(patches.PatchError, match="patched by MindSpeed, but will not run"):
        patches.apply(on_clash="error")


def test_a_later_patcher_is_reported_by_undo():
    original, handle = StockStack.__init__, patches.apply()
    StockStack.__init__ = lambda *arguments: None
    with pytest.warns(patches.PatchWarning, match=f"changed .*{StockStack.__name__}.__init__ after us"):
        handle.undo()
    assert StockStack.__init__ is original


def test_only_an_untested_version_is_warned_of(monkeypatch):
    with warnings.catch_warnings(action="error", category=patches.PatchWarning):
        patches.apply().undo()
    monkeypatch.setattr(versions, "TESTED", ("0.1",))
    with pytest.warns(patches.PatchWarning, match=f"megatron-core {versions.VERSION} is untested"):
        patches.apply().undo()


def test_a_changed_or_missing_target_is_named_and_nothing_is_applied(monkeypatch):
    zeros = torch.zeros
    monkeypatch.setattr(StockStack, "__init__", lambda self, submodules, config: None)
    with pytest.raises(patches.PatchError, match=r"Stack.__init__: it takes \(self, submodules, config\), not"):
        patches.apply()
    monkeypatch.undo()
    monkeypatch.delattr(utils, "get_batch_on_this_cp_rank")
    with pytest.raises(patches.PatchError, match=r"utils:get_batch_on_this_cp_rank: it does not exist"):
        patches.apply(context_layout="contiguous")
    assert (torch.zeros, patches.status()) == (zeros, [])


def test_a_scripts_parser_sees_only_the_flags_that_it_declares(monkeypatch):
    words = "--mamba-expand 3 --ssm-set=seed=1 input --use-fused-swiglu --mamba-d-conv 2 --lr 1"
    monkeypatch.setattr(sys, "argv", ["script", *words.split()])
    parser = argparse.ArgumentParser()
    for name in ("file", "--lr", "--mamba-d-conv"):
        parser.add_argument(name)
    with patches.apply():
        assert vars(parser.parse_args()) == {"file": "input", "lr": "1", "mamba_d_conv": "2"}
    assert "--ssm-set" in parser.epilog


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"flags": ["--mamba-expand"]}, "--mamba-expand needs a value"),
        ({"flags": ["--mamba-d-conv", "0"]}, "conv_width must be positive"),
        ({"flags": ["--context-parallel-algo", "hybrid_cp_algo"]}, "must be one of mamba_cp_algo"),
        ({"flags": ["--ssm-set", "seed"]}, "not of the form key=value"),
        ({"flags": ["--ssm-backend", "cuda"]}, "backend: should be"),
        ({"config": "absent.yaml"}, "cannot read absent.yaml"),
        ({"layers": {0: "mamba9"}}, "the layer kind 'mamba9' is not installed"),
        ({"layers": {0: "mlp"}}, "mlp is not a mixer"),
        ({"layer": {0: "hyena"}}, "did you mean layers"),
        ({"graft": False, "mamba2": {"groups": 2}}, "mamba2 would have no effect"),
        ({"version": 2}, "version"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        patches.apply(**arguments)
    assert patches.status() == []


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
        with pytest.raises(patches.PatchError, match="has set the backend's name to triton"):
            patches.apply("torch")


def test_the_defaults_last_until_their_last_handle_is_undone():
    before, switches = dispatch.default(), {"fft": True}
    first, second, third = patches.apply("torch"), patches.apply("torch"), patches.apply(npu=switches)
    first.undo()
    assert dispatch.default() == ops.Backend("torch", ops.NpuOptions(**switches))
    second.undo()
    with pytest.raises(patches.PatchError, match="has set the backend's npu"):
        patches.apply("npu", npu={"swiglu": False})
    assert dispatch.default() == ops.Backend("auto", ops.NpuOptions(**switches))
    third.undo()
    assert dispatch.default() == before


def test_no_patch_aims_at_our_own_code():
    """The sources also show the targets for other devices and other versions of Megatron."""
    for install_all in (lambda: patches.apply(**EVERYTHING, npu={"fft": True}), adapt_to_meta):
        with install_all():
            targets = [entry.target for entry in patches.status()]
        assert targets and [target for target in targets if target.startswith("ssm_megatron")] == []
    for source in Path(patches.__file__).parent.rglob("*.py"):
        assert not re.search(r"[\"']ssm_megatron[\w.]*:", source.read_text()), source


def test_a_missing_target_applies_nothing():
    zeros = torch.zeros
    with pytest.raises(patches.PatchError, match=r"torch:no_such_name"):
        install([Patch("torch:zeros", lambda _: None, "test"), Patch("torch:no_such_name", lambda _: None, "test")])
    assert torch.zeros is zeros
