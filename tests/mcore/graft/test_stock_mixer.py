"""Our mixer beside the stock MambaMixer, which runs on the drop-ins with the reference backend."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.mamba_mixer import MambaMixer

import ssm_megatron_patches as patches
from ssm_megatron.mcore.graft.stand_ins import NormColumnParallelLinear
from ssm_megatron.mixers import Mamba2
from ssm_megatron.parallel import ContextParallel
from support.problems import assert_agree
from support.ranks import run_ranks
from support.runs import run, stored_tensors
from support.stock import check_optimizer_state_moves, model_of, randomize, spec_with, start

pytestmark = pytest.mark.each_megatron


def both(params=None, **options):
    """One layer with the stock mixer, and one with ours. Each has a fused norm, named as Transformer Engine's."""

    class StockMixer(MambaMixer):
        """The graft leaves a fork's subclass alone."""

    with patches.apply():
        ours = model_of("M", spec := spec_with(params or {}), **options)
        spec.submodules.mamba_layer.submodules.mixer.module = StockMixer
        stock = model_of("M", spec, **options)
    assert isinstance(ours.decoder.layers[0].mixer, Mamba2)
    assert isinstance(stock.decoder.layers[0].mixer, MambaMixer)
    return ours, stock


def results(model, hidden, direction, packing):
    hidden = hidden.clone().requires_grad_()
    mixer = model.decoder.layers[0].mixer
    output = mixer(hidden, packed_seq_params=packing)[0]
    output.backward(direction)
    for parameter in mixer.parameters():  # under context parallelism each rank has a share
        dist.all_reduce(parameter.grad, group=parallel_state.get_context_parallel_group())
    return {"output": output, "input": hidden.grad} | {name: p.grad for name, p in mixer.named_parameters()}


def _matches(tp, cp, options, params, edges):
    start(tp, cp)
    ours, stock = both(params, **options)
    assert [(n, p.shape) for n, p in ours.named_parameters()] == [(n, p.shape) for n, p in stock.named_parameters()]
    randomize(stock)
    ours.load_state_dict({key.replace("conv1d_", "conv1d."): value for key, value in stock.state_dict().items()})

    context = ContextParallel(parallel_state.get_context_parallel_group())
    whole = torch.randn(2, 1 if edges else 3, 48, 32, generator=torch.Generator().manual_seed(0))
    hidden, direction = (context.shard(tokens).transpose(0, 1).contiguous() for tokens in whole)
    if options.get("sequence_parallel"):
        hidden, direction = (t.chunk(tp)[parallel_state.get_tensor_model_parallel_rank()] for t in (hidden, direction))
    packing = edges and PackedSeqParams("thd", torch.tensor(edges, dtype=torch.int32))
    found = results(ours, hidden, direction, packing)
    with patches.apply("reference", graft=False):
        assert_agree(found, results(stock, hidden, direction, packing), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "cp", "options", "params", "edges"),
    [
        (2, 1, {}, {}, None),
        (1, 2, {}, {}, None),
        (2, 2, {"sequence_parallel": True, "mamba_num_heads": 12}, {"d_conv": 3}, None),
        (1, 1, {}, {"expand": 1, "D_has_hdim": True, "chunk_size": 16}, [0, 5, 5, 30]),  # padding follows
        (1, 1, {"use_mamba_mem_eff_path": False}, {"rmsnorm": False}, None),
    ],
)
def test_outputs_and_gradients_match(tp, cp, options, params, edges):
    run_ranks(tp * cp, _matches, tp, cp, options, params, edges)


def _save_or_load(folder, which, saves, tp):
    start(tp)
    model = both()[which]
    if saves:
        randomize(model)
        dist_checkpointing.save(model.sharded_state_dict(), folder)
    else:
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), folder))
    tokens = torch.arange(96).view(2, 48)
    return model(tokens, None, None, labels=tokens).detach()


@pytest.mark.slow
def test_checkpoints_move_in_both_directions(tmp_path):
    stored = []
    for writer, reader in ((0, 1), (1, 0)):
        (folder := tmp_path / str(writer)).mkdir()
        expected = run_ranks(2, _save_or_load, folder, writer, True, 2)[0]
        torch.testing.assert_close(run_ranks(1, _save_or_load, folder, reader, False, 1)[0], expected)
        stored.append(stored_tensors(folder))
    torch.testing.assert_close(*stored, rtol=0, atol=0)
    keys = {key.removeprefix("decoder.layers.0.mixer.") for key in stored[0]}
    assert {"in_proj.layer_norm_weight", "in_proj.weight.dt", "conv1d.weight.B", "conv1d.bias.x", "norm.weight"} < keys


def _resume_optimizer(folder):
    start()
    ours, stock = both(bf16=True, params_dtype=torch.bfloat16)
    with patches.apply():
        check_optimizer_state_moves(stock, ours, folder)


def test_a_stock_runs_optimizer_state_loads_in_its_default_format(tmp_path):
    run_ranks(1, _resume_optimizer, tmp_path)


def _load_trained(folder):
    start()
    recipe_sizes = {"hidden_size": 32, "mamba_state_dim": 8, "mamba_head_dim": 16, "mamba_num_groups": 1}
    with patches.apply():
        tied = {"share_embeddings_and_output_weights": True}
        model = model_of("M*-", model_options=tied, ffn_hidden_size=128, **recipe_sizes)
        model.load_state_dict(dist_checkpointing.load({"model": model.sharded_state_dict()}, folder)["model"])
    assert isinstance(model.decoder.layers[1].self_attention.linear_qkv, NormColumnParallelLinear)
    return model.state_dict()


def test_our_trainers_checkpoint_loads_in_the_stock_spec(tmp_path):
    sizes = ["hidden_size=32", "layers=M*-", "mamba2={state_size: 8, head_dim: 16, groups: 1}", "attention.heads=4"]
    run(tmp_path, "training.steps=1", "model.mlp.activation=gelu", *(f"model.{size}" for size in sizes))
    (folder,) = Path(tmp_path, "checkpoints").iterdir()
    (loaded,), stored = run_ranks(1, _load_trained, folder), stored_tensors(folder)
    norms = [key for key in stored if key.startswith("decoder.") and key.endswith(("norm_weight", "final_norm.weight"))]
    assert len(norms) == 4
    assert all(torch.equal(loaded[key], stored[key]) and stored[key].std() > 0 for key in norms)
