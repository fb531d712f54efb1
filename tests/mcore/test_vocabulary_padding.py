"""Rows that only make TP divide the vocabulary change no initial value, loss, gradient or checkpoint."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from ssm_megatron.mcore import build_model
from ssm_megatron.mcore.checkpoints import Share, Snapshot
from ssm_megatron.mcore.vocabulary import padding_parameters
from ssm_megatron.mixers import MlpConfig
from ssm_megatron.storage.writing import write_index
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.model import transformer_config
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks
from support.runs import stored_tensors

ROWS = 5  # of four ranks, one then has a row of each kind, and one has only padding
TOKENS = torch.arange(12).view(2, 6) % ROWS


def _scored(folder):
    torch.compiler.set_stance("force_eager")
    ranks, found = dist.get_world_size(), {}
    recipe = load_recipe("tiny-mamba2", ["model={layers: [mlp], hidden_size: 16, init_std: 0.5}"])
    recipe = recipe.replaced(parallel={"tensor": ranks})
    with megatron_groups(recipe):
        model_parallel_cuda_manual_seed(0)
        for loss, is_tied in itertools.product(("plain_loss", "fused_loss"), (True, False)):
            config = transformer_config(recipe, [loss])
            model = build_model(config, [MlpConfig()], vocab_size=ROWS, sequence_length=6, tie_embeddings=is_tied)
            losses = model(TOKENS, None, None, labels=TOKENS.flip(1))
            losses.sum().backward()
            logits = model(TOKENS, None, None, runtime_gather_output=True)
            torch.testing.assert_close(F.cross_entropy(logits.mT, TOKENS.flip(1), reduction="none"), losses)
            table = (model.embedding.word_embeddings if is_tied else model.output_layer).weight
            found[loss, is_tied] = losses.detach(), table.grad
        assert padding_parameters(model) == 2 * 16 * (-ROWS % ranks)
        snapshot = Snapshot(Share(model.sharded_state_dict()), False, ROWS)
        return found, snapshot.write(folder), snapshot.common


@pytest.mark.slow
@pytest.mark.each_megatron
def test_four_ranks_score_and_save_what_one_does(tmp_path):
    results = {}
    for ranks in (1, 4):
        (folder := tmp_path / str(ranks)).mkdir()
        results[ranks], files, common = zip(*run_ranks(ranks, _scored, folder), strict=True)
        write_index(folder, list(itertools.chain(*files)), common[0])
    for case, (losses, gradient) in results[1][0].items():
        torch.testing.assert_close([own[case][0] for own in results[4]], [losses] * 4)
        whole = torch.cat([own[case][1] for own in results[4]])
        torch.testing.assert_close(whole[:ROWS], gradient)
        assert len(whole) == 8 and not whole[ROWS:].any()
    torch.testing.assert_close(stored_tensors(tmp_path / "4"), stored_tensors(tmp_path / "1"), rtol=0, atol=0)
