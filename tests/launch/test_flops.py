"""The count of operations, against torch's own counter."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ssm_megatron.mixers import AttentionConfig, HyenaConfig, Mamba1Config, Mamba2Config, MediumFilter, ModalFilter
from ssm_megatron.mixers.flops import multiply_adds, training_flops
from ssm_megatron.platforms import CUDA
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.ranks import run_ranks

LENGTH, HIDDEN = 12, 16
MODELS = [
    ["model.layers=MTSY*-ELP", "model.moe={experts: 4, top_k: 2, size: 24}"],
    [
        "model.layers=M*-E",
        "model.mamba2={groups: 2, ssm_size: 128}",
        "model.attention.head_dim=8",
        "model.mlp.activation=relu2",
        "model.moe={experts: 4, top_k: 1, activation: gelu, shared_size: 40}",
    ],
    [
        "model={layers: M*E, prediction: {depth: 2}}",
        "model.moe={experts: 4, size: 8, latent_size: 12, shared_size: 40, shared_gate: true}",
    ],
]


def _count_whole_models():
    for settings in MODELS:
        recipe = load_recipe("tiny-hybrid", [*settings, f"data.sequence_length={LENGTH}", "kernels.backend=reference"])
        with megatron_groups(recipe):
            module, tokens = Trainer(recipe).module, torch.randint(256, (1, LENGTH))
            further = {"further_labels": tokens.expand(2, -1, -1)} if recipe.model.prediction else {}
            with FlopCounterMode(display=False) as counter:
                module(tokens, None, None, labels=tokens, **further).sum().backward()
        # Projections are the only products of two matrices; scans and attention are batched.
        by_operator = counter.get_flop_counts()["Global"]
        counted = sum(by_operator.get(operator, 0) for operator in (torch.ops.aten.mm, torch.ops.aten.addmm))
        model = recipe.model
        layers = itertools.chain(model.layer_settings(), *model.prediction_settings())
        mixing = sum(multiply_adds(layer, model.hidden_size, LENGTH).mixing for layer in layers)
        assert counted == LENGTH * (training_flops(model, LENGTH, 256) - 6 * mixing), settings


def test_projections_of_every_kind_of_layer():
    run_ranks(1, _count_whole_models)


def _convolve(channels, taps):
    F.conv1d(torch.ones(1, channels, LENGTH + taps - 1), torch.ones(channels, 1, taps), groups=channels)


def _recur(heads, width, size):
    state = torch.zeros(heads, width, size)
    for _ in range(LENGTH):
        state = 0.5 * state + torch.ones(heads, width, 1) @ torch.ones(heads, 1, size)
        state @ torch.ones(heads, size, 1)


def _attend(heads, width):
    with sdpa_kernel(SDPBackend.MATH):
        for seen in range(1, LENGTH + 1):
            F.scaled_dot_product_attention(torch.ones(heads, 1, width), *torch.ones(2, heads, seen, width))


@pytest.mark.parametrize(
    ("settings", "definition"),
    [
        (Mamba1Config(state_size=5), lambda: (_convolve(32, 4), _recur(32, 1, 5))),
        (Mamba2Config(state_size=5, head_dim=8, groups=2), lambda: (_convolve(52, 4), _recur(4, 8, 5))),
        (HyenaConfig(modal=ModalFilter(modes=3)), lambda: (_convolve(48, 3), _recur(16, 1, 3))),
        (HyenaConfig(modal=ModalFilter(truncate=9)), lambda: (_convolve(48, 3), _convolve(16, 9))),
        (HyenaConfig(filter="medium", medium=MediumFilter(taps=10)), lambda: (_convolve(48, 3), _convolve(16, 10))),
        (AttentionConfig(heads=4, kv_heads=2, head_dim=6), lambda: _attend(4, 6)),
    ],
)
def test_mixing_is_counted_as_it_is_defined(settings, definition):
    with FlopCounterMode(display=False) as counter:
        definition()
    assert counter.get_total_flops() == 2 * LENGTH * multiply_adds(settings, HIDDEN, LENGTH).mixing


def test_a_vocabulary_is_needed():
    with pytest.raises(ValueError, match="vocab_size"):
        training_flops(load_recipe("tiny-hyena").model, LENGTH)


def test_devices_are_told_apart_by_whole_words():
    peak_flops = CUDA.peak_flops
    assert peak_flops("NVIDIA H100 PCIe") < peak_flops("NVIDIA H100 80GB HBM3") == peak_flops("NVIDIA H200")
    assert peak_flops("NVIDIA A100-SXM4-80GB") and peak_flops("NVIDIA RTX A1000") is None


def test_it_needs_neither_pydantic_nor_megatron():
    hide = "import sys; sys.modules.update(pydantic=None, megatron=None); import ssm_megatron.mixers.flops"
    subprocess.run([sys.executable, "-c", hide], check=True)
