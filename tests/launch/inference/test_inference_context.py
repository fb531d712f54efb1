"""The mixers under Megatron's own static inference context."""

import contextlib

import pytest
import torch
from megatron.core.inference.contexts import StaticInferenceContext

import ssm_megatron_patches as patches
from ssm_megatron_launch import load_model
from support.ranks import run_ranks
from support.stock import model_of, randomize, start

pytestmark = pytest.mark.each_megatron
TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_decodes(model):
    expected, context = model.eval()(TOKENS, None, None), StaticInferenceContext(3, 16)
    for holder in (context, getattr(context, "config", context)):  # the newer Megatron reads the second
        holder.materialize_only_last_token_logits = False
    with contextlib.suppress(ImportError):  # what the newer Megatron's engines do
        from megatron.core.inference.utils import InferenceMode

        InferenceMode.set_active()
    for rows in (slice(None), slice(1, None)):  # a context is used again
        context.reset()
        for piece in TOKENS[rows].split([9, 1, 1, 1], 1):
            first = context.sequence_len_offset
            logits = model(piece, None, None, inference_context=context, runtime_gather_output=True)
            torch.testing.assert_close(logits, expected[rows, first : first + piece.shape[1]], rtol=1e-4, atol=1e-4)
            context.increment_sequence_len_offset(piece.shape[1])
    context.increment_sequence_len_offset(1)
    with pytest.raises(ValueError, match="at token 13, but this mixer has seen 12"):
        model(piece, None, None, inference_context=context, runtime_gather_output=True)


def _grafted():
    start()
    with patches.apply(side_by_side={"attention": {"heads": 4, "rope_fraction": 1}}):
        randomize(model := model_of("MS*YLP", model_options={"position_embedding_type": "rope"}))
        assert_decodes(model)


def _loaded(folder):
    with load_model(folder) as model:
        assert_decodes(model.module)


def test_a_grafted_model():
    run_ranks(1, _grafted)


def test_our_own_model(hybrid):
    run_ranks(1, _loaded, hybrid)
