"""`model.residual_in_fp32` beside transformers' own."""

import pytest
import torch
import transformers

from ssm_megatron_launch import convert
from support.ranks import run_ranks
from support.streams import streams

pytestmark = pytest.mark.slow


def test_the_stream_keeps_what_transformers_keeps(tmp_path):
    """The embeddings are so large that a stream in bfloat16 rounds away much of what the layers add."""
    tokens, expected = torch.arange(12)[None], {}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}
    for is_wide in (True, False):
        torch.manual_seed(0)
        config = transformers.Mamba2Config(vocab_size=16, residual_in_fp32=is_wide, **sizes)
        model = transformers.Mamba2ForCausalLM(config).bfloat16().eval().requires_grad_(False)
        embedded = model.backbone.embeddings.weight.normal_(0, 256)[tokens].float()
        model.backbone.norm_f.register_forward_pre_hook(lambda _, seen, key=is_wide: expected.update({key: seen[0]}))
        model(tokens)
        model.save_pretrained(tmp_path / f"hf-{is_wide}")
        convert(tmp_path / f"hf-{is_wide}", tmp_path / str(is_wide), "megatron")

    ((wide, narrow),) = run_ranks(1, streams, [tmp_path / "True", tmp_path / "False"], tokens)
    assert (wide.dtype, narrow.dtype) == (expected[True].dtype, expected[False].dtype)
    errors = [(found - expected[True]).norm() / (expected[True] - embedded).norm() for found in (wide, narrow)]
    print(f"what the layers add is off by {errors[0]:.1%} in float32, and by {errors[1]:.1%} in bfloat16")
    assert errors[0] < 2e-2 and errors[1] > 0.2
