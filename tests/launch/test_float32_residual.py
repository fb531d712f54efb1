"""`model.residual_in_fp32` in training, through every kind of layer."""

import json

import pytest
import torch
import torch.distributed as dist

from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.planning import print_plan
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.ranks import run_ranks
from support.runs import QUICK, layout, training_samples

pytestmark = pytest.mark.slow
WIDE = ["model={layers: 'M*-E', hidden_size: 32, residual_in_fp32: true, residual_multiplier: 0.5, vocab_size: 257}"]
WIDE += ["model.mamba2={head_dim: 8, state_size: 4}", "model.attention={heads: 2}", "model.mlp={size: 16, bias: true}"]
WIDE += ["model.moe={experts: 4, groups: 2, size: 8, scores: sigmoid, bias_update_rate: 0.01}", "kernels.backend=torch"]
WIDE += ["training={precision: bf16, global_batch_size: 4}", "speed={fused_loss: false, fused_activation: false}"]


def _two_steps(overrides, folder):
    recipe = load_recipe("tiny-mamba2", [*QUICK, *WIDE, *overrides, f"output={folder}/run"], dist.get_world_size())
    with megatron_groups(recipe):
        trainer, samples, types = Trainer(recipe), training_samples(recipe, folder), set()
        for layer in trainer.module.decoder.layers:
            layer.register_forward_hook(lambda _, inputs, output: types.add(output[0].dtype))
        steps = [trainer.step(step, samples) for step in (1, 2)]
        assert types == {torch.float32}
        return [step[name] for step in steps for name in ("loss", "grad_norm")]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return run_ranks(1, _two_steps, [], tmp_path_factory.mktemp("one"))[0]


@pytest.mark.each_megatron
def test_stages_and_recompute_round_nothing(one_rank, tmp_path):
    found = run_ranks(2, _two_steps, [*layout(pipeline=2), "training.recompute=true"], tmp_path)[0]
    assert found[0] == one_rank[0]
    assert found == pytest.approx(one_rank, rel=1e-3)  # one rank adds the tied table's gradients in bfloat16


def test_on_gpus_with_transformer_engine_and_sequence_parallelism(one_rank, tmp_path):
    sizes = layout(tensor=2, sequence=True)
    found = run_ranks(2, _two_steps, sizes, tmp_path, device="cuda", transformer_engine=True)[0]
    assert found == pytest.approx(one_rank, rel=2e-2)


def test_the_plan_counts_the_wider_stream(capsys):
    sent = []
    for is_wide in ("false", "true"):
        settings = [*WIDE, *layout(pipeline=2), f"model={{residual_in_fp32: {is_wide}, tie_embeddings: false}}"]
        print_plan("tiny-mamba2", settings, None, None, True)
        sent.append(json.loads(capsys.readouterr().out)["stages"][0]["without_recompute"]["traffic"]["pipeline"])
    assert sent == [size * 4 * 192 * 32 for size in (2, 4)]
