"""What the tests of all mixers leave out."""

import pytest
import torch

from ssm_megatron.mixers import GatedDelta, GatedDeltaConfig
from ssm_megatron.mixers.flops import multiply_adds
from ssm_megatron.mixers.settings import check_parallel_size
from support.mixers import VARIANTS, build


def test_the_projection_is_cut_part_by_part():
    mixer = GatedDelta(4, GatedDeltaConfig(key_heads=1, value_heads=2, key_head_dim=4, value_head_dim=2))
    rows = mixer.specs["in_proj.weight"].split
    assert list(rows.parts) == ["query", "key", "value", "z", "beta", "alpha"]
    assert rows.take(torch.arange(20), 1, 2).tolist() == [2, 3, 6, 7, 10, 11, 14, 15, 17, 19]


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("gated-delta")])
def test_the_counted_projections_are_the_built_ones(name):
    built = sum(p.numel() for key, p in build(VARIANTS[name]).named_parameters() if key.endswith("proj.weight"))
    assert multiply_adds(VARIANTS[name], 16, 8).projections == built


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"key_heads": 3, "value_heads": 4}, 1, "key_heads=3 must divide value_heads=4"),
        ({"decay": "off", "decay_rank": 4}, 1, "decay_rank=4 would have no effect"),
        ({"key_heads": 2, "value_heads": 4}, 8, r"4 value heads. Legal sizes: \[1, 2, 4\]"),
        ({"key_heads": 3, "value_heads": 6}, 2, r"3 key heads, or be a multiple of them. Legal sizes: \[1, 3, 6\]"),
        ({"key_heads": 4, "gate_rank": 6}, 4, r"6 rows of gate_rank. Legal sizes: \[1, 2\]"),
    ],
)
def test_impossible_settings_are_named(settings, ranks, message):
    settings = GatedDeltaConfig(**settings)
    with pytest.raises(ValueError, match=message):
        settings.check(16)
        check_parallel_size([settings], 16, "tensor", ranks)
