"""The loss in pieces and recomputing by kind change what a step holds, and not its result."""

import collections
import importlib
import sys

import pytest
import torch
from megatron.core.tensor_parallel import layers
from torch.utils._python_dispatch import TorchDispatchMode

from ssm_megatron import apex
from ssm_megatron.errors import SettingsError
from ssm_megatron.mcore import loss
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.model import model_of, transformer_config
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support import apex_stand_in
from support.ranks import run_ranks
from support.runs import QUICK, layout
from support.storages import Storages

SMALL = [
    *QUICK,
    "model={layers: M-*M, hidden_size: 16, init_std: 0.2, vocab_size: 257, mamba2: {head_dim: 8, state_size: 4}}",
    "model={logits_divisor: 2, prediction: {layers: '*-'}}",
    "data.sequence_length=24",
    "training={steps: 2, global_batch_size: 2}",
]


class _Logits(TorchDispatchMode):
    """Finds the most tokens of any tensor that is as wide as the vocabulary, or as a rank's half of the padded one."""

    tokens = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and result.shape[-1:] in ((257,), (129,)) and not func.is_view:
            self.tokens = max(self.tokens, result.shape[:-1].numel())
        return result


def _samples():
    rows = torch.randint(255, (4, 25), generator=torch.Generator().manual_seed(0))
    return [{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.ones(24)} for row in rows]


def _two_steps(cases, piece_tokens):
    """For each case its figures, how often each module ran in a step, and the most tokens whose logits were held."""
    loss.PIECE_LOGITS["host"], loss.LEAST_PIECE_TOKENS, results, samples = 1, piece_tokens, [], _samples()
    for case in cases:
        recipe, runs = load_recipe("tiny-hybrid", [*SMALL, *case]), collections.Counter()
        with megatron_groups(recipe):
            trainer = Trainer(recipe)
            figures = [trainer.step(1, samples)]
            with _Logits() as logits:
                with torch.nn.modules.module.register_module_forward_pre_hook(
                    lambda module, _, runs=runs: runs.update([type(module).__name__])
                ):
                    figures.append(trainer.step(2, samples))
                figures.append(trainer.validate(samples[:2]))
            results.append((figures, runs, logits.tokens))
    return results


def _with_fused_accumulation(site, *arguments):
    sys.path.insert(0, site)
    apex.uses = lambda part, wanted: part == "gradient_accumulation"
    layers.fused_weight_gradient_mlp_cuda = importlib.import_module("fused_weight_gradient_mlp_cuda")
    layers._grad_accum_fusion_available = True
    results = _two_steps(*arguments)
    assert sys.modules["apex"].calls["gradient_accumulation"]
    return results


def _kept_by_forward(values):
    kept, tokens = [], torch.zeros(2, 24, dtype=torch.long)
    for value in values:
        recipe = load_recipe("tiny-hybrid", [*SMALL, "model.prediction=null", f"training.recompute={value}"])
        with megatron_groups(recipe):
            model = model_of(recipe, transformer_config(recipe))
            with Storages() as storages:
                losses = model(tokens, None, None, labels=tokens)
            assert losses.requires_grad
            kept.append(storages.held)
    return kept


def _on_one_rank(cases):
    whole = _two_steps(cases, 48)
    kept = _kept_by_forward(["false", "[mlp]", "[mlp, mamba2]", "[mlp, mamba2, attention]", "true"])
    assert kept[0] > kept[1] > kept[2] > kept[3] == kept[4]
    return whole


@pytest.mark.slow
@pytest.mark.each_megatron
def test_small_pieces_and_listed_kinds_give_the_step_of_whole_logits(tmp_path):
    """The trainer always overlaps the reduction of gradients, and on context ranks the gathering of weights too."""
    untied, half = "model.tie_embeddings=false", "training.precision=fp16"
    ((tied, apart, scaled),) = run_ranks(1, _on_one_rank, [[], [untied], [half]])
    cases = [
        [*layout(tensor=2, sequence=True), "training.recompute=[attention]"],
        [*layout(tensor=2), untied],
        [*layout(pipeline=2), "parallel.stage_layers=[2, 2]", half, "training.recompute=[MLP, mamba2]"],
        layout(context=2),
    ]
    site = apex_stand_in.write(tmp_path, compiled=True)
    (tmp_path / "amp_C.py").unlink()  # which leaves Adam to torch
    first, second = run_ranks(2, _with_fused_accumulation, site, cases, 7)
    for (found, _, _), own in zip(first, (tied, apart, scaled, tied), strict=True):
        for ours, theirs in zip(found, own[0], strict=True):
            assert ours == pytest.approx(theirs, rel=4e-3 if own is scaled else 6e-6)
        assert found[1]["grad_norm"] is not None
    assert [result[2] for result in (tied, *second)] == [48, 7, 7, 7, 7]

    def runs(result):
        return [result[1][name] for name in ("Attention", "MLP", "MegatronMamba2")]

    assert [runs(result) for result in (tied, first[0], first[1])] == [[2, 2, 2], [4, 2, 2], [2, 2, 2]]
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
