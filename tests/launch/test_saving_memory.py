"""The loss in pieces and recomputing by kind change what a step holds, and not its result."""

import collections

import pytest
import torch

from ssm_megatron.errors import SettingsError
from ssm_megatron.mcore import loss
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.ranks import run_ranks
from support.runs import QUICK, layout

SMALL = [
    *QUICK,
    "model={layers: M-*M, hidden_size: 16, init_std: 0.2, vocab_size: 257, mamba2: {head_dim: 8, state_size: 4}}",
    "model={logits_divisor: 2, prediction: {layers: '*-'}}",
    "data.sequence_length=24",
    "training={steps: 2, global_batch_size: 2}",
]


def _two_steps(cases, piece_tokens):
    """For each case its figures, and how often each layer, by number, ran in a step."""
    loss.PIECE_LOGITS["host"], loss.LEAST_PIECE_TOKENS, results = 1, piece_tokens, []
    rows = torch.randint(255, (4, 25), generator=torch.Generator().manual_seed(0))
    samples = [{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.ones(24)} for row in rows]
    for case in cases:
        recipe, runs = load_recipe("tiny-hybrid", [*SMALL, *case]), collections.Counter()
        with megatron_groups(recipe):
            trainer = Trainer(recipe)
            figures = trainer.step(1, samples)
            with torch.nn.modules.module.register_module_forward_pre_hook(
                lambda module, _, runs=runs: runs.update([type(module).__name__])
            ):
                results.append(([figures, trainer.step(2, samples)], runs))
    return results


@pytest.mark.slow
@pytest.mark.each_megatron
def test_small_pieces_and_listed_kinds_give_the_step_of_whole_logits():
    untied, half = "model.tie_embeddings=false", "training.precision=fp16"
    (whole,) = run_ranks(1, _two_steps, [[], [untied], [half]], 48)
    cases = [
        [*layout(tensor=2, sequence=True), "training.recompute=[attention]"],
        [*layout(tensor=2), untied],
        [*layout(pipeline=2), half, "training.recompute=[MLP, mamba2]"],
    ]
    first, second = run_ranks(2, _two_steps, cases, 7)
    for (found, _), (expected, _), tolerance in zip(first, whole, (6e-6, 6e-6, 4e-3), strict=True):
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == pytest.approx(theirs, rel=tolerance)
        assert found[1]["grad_norm"] is not None

    def runs(result):
        return [result[1][name] for name in ("Attention", "MLP", "MegatronMamba2")]

    assert [runs(result) for result in (whole[0], first[0], first[1])] == [[2, 2, 2], [4, 2, 2], [2, 2, 2]]
    assert [runs(first[2]), runs(second[2])] == [[0, 2, 2], [2, 2, 2]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[mamba2, moe]", "lists moe, but the model's kinds of layer are mamba2$"),
        ("mamba2", "training.recompute: should be a valid boolean or should be a list, not 'mamba2'"),
    ],
)
def test_only_the_models_kinds_can_be_listed(value, message):
    with pytest.raises(SettingsError, match=message):
        load_recipe("tiny-mamba2", [f"training.recompute={value}"])
