"""Our flags among the words of someone else's script."""

import argparse
import sys

import pytest

from ssm_megatron.errors import SettingsError
from ssm_megatron_patches import flags
from ssm_megatron_patches.registry import install


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        (["--ssm-set", "seed=2", "--ssm-config=a.yaml", "--ssm-set=seed=1"], ["a.yaml", {"seed": 2}, {"seed": 1}]),
        (["--ssm-set=mamba2.dt_limit=[0, 1]"], [{"mamba2": {"dt_limit": [0, 1]}}]),
        (["--use-fused-swiglu", "input"], [{"npu": {"swiglu": True}}]),
        (["--ssm-config", "-a.yaml"], ["-a.yaml"]),
        (["--", "--ssm-backend", "torch"], [{"backend": "torch"}]),
        (["--mamba-exp", "3", "--ssm", "-h", "--help", "--use-fused-swiglu=no", ""], []),
    ],
)
def test_settings_are_read_in_order_and_other_words_left(words, settings):
    assert flags.settings_in(words) == settings


@pytest.mark.parametrize("words", [["--ssm-set"], ["--ssm-set", "--lr", "1"], ["--ssm-set", "--ssm-set=seed=1"]])
def test_a_missing_value_is_named(words):
    with pytest.raises(SettingsError, match=r"^--ssm-set needs a value$"):
        flags.settings_in(words)


@pytest.mark.parametrize(
    ("words", "rest"),
    [
        (["--mamba-expand=3"], []),  # our parser then gets the very words that the script's does
        (["a b", "--mamba-expand", "3", "", "-x", "--use-fused-swiglu=no"], ["a b", "", "-x", "--use-fused-swiglu=no"]),
    ],
)
def test_a_script_gets_its_own_words_as_they_were(words, rest, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", *words])
    with install(flags.patches(words)):
        assert argparse.ArgumentParser().parse_known_args()[1] == rest
        assert flags.settings_in(words) == [{"mamba2": {"expand": 3}}]
