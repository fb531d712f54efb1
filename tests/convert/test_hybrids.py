"""Logits, cached decoding and every gradient of a training step beside transformers', alone and at TP2 x CP2."""

import pytest
import torch.nn.functional as F

from ssm_megatron_launch import convert
from support.converted import assert_same_logits
from support.families import HYBRIDS, tiny_model
from support.ranks import run_ranks
from support.runs import stored_tensors
from support.stepped import LABELS, TOKENS, logits_and_gradients

LAYOUTS = {"alone": (1, 1), "at TP2 x CP2": (4, 2)}  # ranks, and how many share a sequence


def imported(model, folder):
    model.save_pretrained(folder / "theirs")
    convert(folder / "theirs", folder / "ours", "megatron")
    return folder / "ours"


def their_step(model, folder):
    """The logits, and the gradients under our keys: an import only moves values, so it moves gradients too."""
    logits = model(TOKENS, use_cache=False).logits
    F.cross_entropy(logits.flatten(0, 1), LABELS.flatten()).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    return logits.detach(), stored_tensors(imported(model, folder))


def assert_same_gradients(name, ranks, expected):
    """Every rank's copy counts. A gradient that is zero but for rounding is measured against the largest."""
    assert {key for shards in ranks for key, _, _ in shards} == expected.keys()
    floor, errors = 1e-3 * max(gradient.norm() for gradient in expected.values()), {}
    for shards in ranks:
        for key, place, gradient in (shard for shard in shards if not shard[0].endswith(".expert_bias")):  # a buffer
            wanted = expected[key][place]
            errors[key] = max(errors.get(key, 0), ((gradient - wanted).norm() / max(wanted.norm(), floor)).item())
            assert gradient.isfinite().all(), (name, key)
    print(f"{name}: {len(errors)} gradients differ by {max(errors.values()):.1e}")
    assert not {key: error for key, error in errors.items() if error > 1e-4}, name


@pytest.mark.slow
@pytest.mark.parametrize("group", HYBRIDS)
def test_an_import_computes_and_trains_as_its_source(group, tmp_path):
    folders, expected = {}, {}
    for name in HYBRIDS[group]:
        model = tiny_model(name)
        folders[name] = imported(model, tmp_path / name / "weights")
        expected[name] = their_step(model, tmp_path / name / "gradients")
    for layout, (count, context) in LAYOUTS.items():
        ranks = run_ranks(count, logits_and_gradients, folders, context)
        for name, (logits, gradients) in expected.items():
            found = {
                f"{mode} on rank {n}": values for n, own in enumerate(ranks) for mode, values in own[name][0].items()
            }
            assert_same_logits(f"{name} {layout}", found, logits)
            assert_same_gradients(f"{name} {layout}", [own[name][1] for own in ranks], gradients)
