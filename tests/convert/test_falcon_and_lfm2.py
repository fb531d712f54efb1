"""The settings of Falcon-H1 and LFM2. test_hybrids.py compares what their models compute."""

import pytest
import transformers

from ssm_megatron.convert.families import FAMILIES
from ssm_megatron.convert.settings import check_same, resolved
from ssm_megatron_launch.conversion.families import family_for_export, model_from
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import load_recipe


def model_of(recipe, *overrides):
    return load_recipe(recipe, ["data.path=corpus", *overrides]).model


@pytest.mark.parametrize("family", ["falcon_h1", "lfm2", "lfm2_moe"])
def test_a_config_means_the_same_without_its_defaults(family):
    given = {"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2_moe" else {}
    theirs, table = transformers.AutoConfig.for_model(family, **given), FAMILIES[family]
    assert model_from(table, given) == model_from(table, theirs.to_dict())


def test_the_falcon_recipe_has_the_published_multipliers():
    _, config = family_for_export(model_of("falcon-h1-0.5b"), {}, "falcon_h1")
    assert (config["key_multiplier"], config["lm_head_multiplier"]) == (0.390625, 0.0390625)
    assert (config["mamba_d_ssm"], config["mamba_n_heads"], config["mamba_rms_norm"]) == (1536, 24, False)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("tiny-side-by-side", "falcon_h1"), ("tiny-short-conv", "lfm2"), ("tiny-kimi-delta", "kimi_linear")],
)
def test_the_tiny_recipes_export(recipe, name):
    model = model_of(recipe, "model.vocab_size=256")
    family, config = family_for_export(model, {}, None)
    assert family.name == config.pop("model_type") == name
    check_same(
        resolved(model), resolved(model_from(family, transformers.AutoConfig.for_model(name, **config).to_dict()))
    )


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        ("tiny-side-by-side", "side_by_side.attention.rope_fraction=0.5"),
        ("tiny-side-by-side", "side_by_side.attention.window=8"),
        ("tiny-side-by-side", "side_by_side.mamba2.ssm_size=64"),
        ("tiny-short-conv", "mlp.gate_multiplier=2.0"),
        ("tiny-short-conv", "short_conv.projection_bias=true"),
        ("tiny-mamba2", "mamba2.out_proj_bias=true"),
    ],
)
def test_an_export_loses_no_setting(recipe, setting):
    with pytest.raises(UserError, match=f"cannot express model.{setting.replace('=', ' = ')}"):
        family_for_export(model_of(recipe, "model.vocab_size=256", f"model.{setting}"), {}, None)
