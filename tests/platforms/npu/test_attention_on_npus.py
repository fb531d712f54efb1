"""Attention and inference on a simulated NPU, where torch's own attention would be a fused operator in disguise."""

import contextlib
import io
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ssm_megatron import ops
from ssm_megatron.ops.attention import products
from ssm_megatron.parallel.collectives import Transfer
from ssm_megatron_launch import cli, load_model
from ssm_megatron_launch.errors import UserError
from support.ascend import operators
from support.ascend.documented import documented
from support.attention import LAYOUTS, check, problems_for
from support.ranks import run_ranks
from support.runs import run
from support.simulator import device


def _switched_off():
    F.scaled_dot_product_attention, products._BLOCK_SCORES, seen = None, 200, set()

    def record(name, tensors):
        tensors = [t for t in tensors if t.is_floating_point()] or tensors
        seen.update((name, str(t.dtype).removeprefix("torch.")) for t in tensors)

    ops.set_npu_options(fusion_attention=False)
    with device.recording(record):
        for layout in LAYOUTS:
            for (rows, lengths), dtype in zip(problems_for(layout), (torch.float32, torch.bfloat16), strict=True):
                check("npu", lengths, rows=rows, layout=layout, dtype=dtype)
                check("npu", lengths, rows=rows, layout=layout, dtype=dtype, window=4)
    assert not operators.calls
    undocumented = {(name, dtype) for name, dtype in seen if name != device.READ and dtype not in documented(name)}
    assert not undocumented, undocumented

    seen.clear()
    with device.recording(record):
        Transfer(torch.ones(2, 3, dtype=torch.bfloat16).to("npu"), [1, 1], [1, 1], dist.group.WORLD).wait()
    assert {dtype for name, dtype in seen if name == "alltoall_base_"} == {"bfloat16"}


def test_without_the_fused_operator_it_is_documented_products_under_cp():
    run_ranks(2, _switched_off, device="npu")


def _fused_windows():
    for rows, lengths in problems_for("zigzag"):
        check("npu", lengths, rows=rows, layout="zigzag", dtype=torch.bfloat16, window=4)
    return operators.calls["npu_fusion_attention"]


def test_a_window_is_the_fused_operators_band():
    assert all(run_ranks(2, _fused_windows, device="npu"))


def test_plain_attention_keeps_no_scores_and_repeats_its_dropout(monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_SCORES", 64 * 16)
    query, key, dy = torch.randn(1, 64, 1, 64), torch.randn(1, 64, 1, 64), torch.randn(1, 64, 1, 64)
    value = torch.eye(64)[None, :, None].requires_grad_()  # so the output is the weights after dropout
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        weights = products.attend_in_blocks(query, key, value, 0.5)
    given = {t.untyped_storage().data_ptr() for t in (query, key, value)}
    assert {t.untyped_storage().data_ptr() for t in kept if t.numel()} <= given
    assert 0.4 < (weights > 0).sum() / (64 * 65 / 2) < 0.6
    (dv,) = torch.autograd.grad(weights, value, dy)
    torch.testing.assert_close(dv, torch.einsum("bihj,bihp->bjhp", weights, dy))


def _generated(folder, *options):
    operators.calls.clear()
    words = ["generate", str(folder), "--prompt", "import ", "--max-new-tokens", "4", "--json", *options]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.app(words, standalone_mode=False)
    return json.loads(printed.getvalue())["tokens"], set(operators.calls)


def _last_logits(folder, **options):
    """Of two sequences of different lengths, after a prefill and one step of decoding."""
    with load_model(folder, **options) as model:
        cache = model.new_cache(2)
        model(torch.arange(1, 10), cache, cu_seqlens=[0, 3, 9])
        return model([[7], [8]], cache).cpu()


def _infer_on_npu(folder):
    F.scaled_dot_product_attention = None
    with pytest.raises(UserError, match=r"did you mean npu\.fusion_attention"):
        _generated(folder, "--npu", "fusion_atention=false")
    fused, off = _generated(folder), _generated(folder, "--npu", "fusion_attention=false")
    assert fused == (off[0], off[1] | {"npu_fusion_attention"}) and "npu_fusion_attention" not in off[1]
    return _last_logits(folder), _last_logits(folder, npu={"fusion_attention": False})


def _infer_on_cpu(folder):
    with pytest.raises(UserError, match="--npu would have no effect"):
        _generated(folder, "--npu", "fusion_attention=false")
    return _last_logits(folder)


@pytest.mark.slow
def test_inference_takes_the_switches_and_decodes_without_a_mask_to_broadcast(tmp_path):
    run(tmp_path, "model.layers=[attention,mlp]", "training.steps=2", recipe="tiny-hybrid")
    (expected,), (found,) = run_ranks(1, _infer_on_cpu, tmp_path), run_ranks(1, _infer_on_npu, tmp_path, device="npu")
    for logits in found:
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
