"""Our layers inside Megatron's model, optimizer and checkpoints."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

from ssm_megatron.mcore import build_model
from ssm_megatron.mixers import Mamba2Config
from ssm_megatron.ops import Backend, dispatch
from ssm_megatron.parallel import ContextParallel
from ssm_megatron.storage.writing import write_index
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.model import count_parameters, transformer_config
from ssm_megatron_launch.recipes import load_recipe, shipped_recipes
from ssm_megatron_launch.train import state
from ssm_megatron_launch.train.trainer import Trainer
from support.mixers import VARIANTS, build, randomized
from support.problems import assert_agree
from support.ranks import run_ranks
from support.runs import QUICK, layout, stored_tensors, training_samples


def _with_trainer(function, overrides, *arguments):
    recipe = load_recipe("tiny-hybrid", [*QUICK, *overrides], dist.get_world_size())
    with megatron_groups(recipe):
        return function(Trainer(recipe), *arguments)


def on_ranks(ranks, function, overrides=(), *arguments):
    return run_ranks(ranks, _with_trainer, function, overrides, *arguments)


def mixer_of(trainer, settings, hidden_size=16):
    config = dataclasses.replace(transformer_config(trainer.recipe), hidden_size=hidden_size)
    return (
        build_model(config, [settings] * config.num_layers, vocab_size=256, sequence_length=48).decoder.layers[0].mixer
    )


def _mixers_equal_one_rank(trainer, variants=None):
    tp, sequence = parallel_state.get_tensor_model_parallel_group(), trainer.recipe.parallel.sequence
    cp = ContextParallel(parallel_state.get_context_parallel_group())

    def mine(tokens):
        tokens = cp.shard(tokens.transpose(0, 1)).transpose(0, 1)
        return (tokens.chunk(tp.size())[tp.rank()] if sequence else tokens).contiguous()

    for settings in variants or (*VARIANTS.values(), Mamba2Config(state_size=6, head_dim=8, groups=1)):
        if settings.tensor_parallel_obstacle(16, tp.size()):
            continue
        whole, part = (
            randomized(build(settings, backend="reference")).double(),
            randomized(mixer_of(trainer, settings)),
        )
        hidden, direction = torch.randn(2, 16, 3, 16, generator=torch.Generator().manual_seed(0))
        wide, local = hidden.double().requires_grad_(), mine(hidden).requires_grad_()
        (output := whole(wide)).backward(direction.double())
        (local_output := part(local)[0]).backward(mine(direction))

        found, expected = {"y": local_output, "dx": local.grad}, {"y": mine(output), "dx": mine(wide.grad)}
        for name, spec in part.specs.items():
            found[name], gradient = part.get_parameter(name).grad, whole.get_parameter(name).grad
            dist.all_reduce(found[name], group=cp.group)
            if sequence and getattr(part.get_parameter(name), "sequence_parallel", False):
                dist.all_reduce(found[name], group=tp)
            expected[name] = spec.split.take(gradient, tp.rank(), tp.size()) if spec.split else gradient
        assert_agree(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("sequence", [False, True], ids=["", "sequence"])
@pytest.mark.parametrize(("tensor", "context"), [(2, 2), (4, 1)])
def test_parallel_mixer_equals_one_rank(tensor, context, sequence):
    on_ranks(4, _mixers_equal_one_rank, layout(tensor=tensor, context=context, sequence=sequence))


def _literal_rows(trainer):
    with pytest.raises(ValueError, match=r"3 groups.*Legal sizes: \[1, 3, 6\]"):
        mixer_of(trainer, Mamba2Config(state_size=2, head_dim=4, groups=3), hidden_size=12)
    mixer = mixer_of(trainer, Mamba2Config(state_size=2, head_dim=4, groups=2), hidden_size=4)
    first_rows = {"z": 0, "x": 8, "B": 16, "C": 20, "dt": 24}
    shards = mixer.sharded_state_dict()["in_proj.weight"].build()
    return [first_rows[s.key.split(".")[-1]] + s.global_offset[0] + row for s in shards for row in range(len(s.data))]


def test_checkpoint_knows_where_each_ranks_rows_belong():
    first, second = on_ranks(2, _literal_rows, layout(tensor=2))
    assert first == [0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 20, 21, 24]
    assert second == [4, 5, 6, 7, 12, 13, 14, 15, 18, 19, 22, 23, 25]


def _save_model(trainer, folder):
    dist_checkpointing.save(trainer.module.sharded_state_dict(), str(folder))


@pytest.mark.slow
def test_initial_values_depend_on_the_seed_alone(tmp_path):
    stored = []
    for index, settings in enumerate([[], layout(tensor=4), layout(tensor=2, pipeline=2), ["training.seed=1"]]):
        (folder := tmp_path / str(index)).mkdir()
        settings = [*settings, "model.tie_embeddings=false", "model.layers=MY-S*-EE", "model.moe={experts: 2, size: 8}"]
        settings.append("parallel.sequence=true")
        on_ranks(load_recipe("tiny-hybrid", settings).parallel.ranks, _save_model, settings, folder)
        stored.append(stored_tensors(folder))
    torch.testing.assert_close(stored[1], stored[0], rtol=0, atol=0)
    torch.testing.assert_close(stored[2], stored[0], rtol=0, atol=0)
    for key in ("output_layer.weight", "decoder.layers.0.mixer.A_log"):
        assert not torch.equal(stored[3][key], stored[0][key])
    assert not torch.equal(*(stored[0][f"decoder.layers.{layer}.mlp.linear_fc1.weight"] for layer in (2, 5)))


def _replicated_after_training(trainer, folder):
    samples = training_samples(trainer.recipe, folder)
    norms = [trainer.step(step, samples)["grad_norm"] for step in range(1, 21)]
    named = trainer.module.named_parameters()
    return norms, {name: p.detach() for name, p in named if not getattr(p, "tensor_model_parallel", False)}


@pytest.mark.slow
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.thorough("False")
def test_replicated_weights_stay_identical(tmp_path, sequence):
    settings = [
        "training.steps=20",
        "model.mamba2.projection_bias=true",
        "model.hidden_size=32",
        "model.hyena.modal.groups=1",
    ]
    ((expected, _),) = on_ranks(1, _replicated_after_training, settings, tmp_path)
    first, second = on_ranks(2, _replicated_after_training, settings + layout(tensor=2, sequence=sequence), tmp_path)
    replicated = {"0.mixer.out_proj.bias", "1.mixer.filter.residues", "3.mixer.B_norm.weight"}
    assert {f"decoder.layers.{name}" for name in replicated} <= first[1].keys()
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[0] == pytest.approx(expected, rel=1e-4)


def _step_without_gradients(trainer):
    before = {name: p.detach().clone() for name, p in trainer.module.named_parameters()}
    trainer.models[0].zero_grad_buffer()
    trainer.optimizer.step()
    return before, {name: p.detach() for name, p in trainer.module.named_parameters()}


def test_weight_decay_spares_the_dynamics():
    settings = ["training.lr=0.1", "training.weight_decay=0.1", "model.mamba2.D_per_channel=true"]
    ((before, after),) = on_ranks(1, _step_without_gradients, settings)
    mamba = [f"{layer}.mixer.{name}" for layer in (0, 3) for name in ("in_proj.weight", "A_log", "D", "dt_bias")]
    for name in mamba + [f"1.mixer.filter.{name}" for name in ("log_rates", "angles", "residues", "D")]:
        key = f"decoder.layers.{name}"
        torch.testing.assert_close(after[key], before[key] * (0.99 if "proj" in name else 1), rtol=1e-6, atol=0)


def _save_before_any_step(trainer, folder):
    trainer.module.decoder.layers[0].mixer.dt_bias.data.fill_(0.125)
    snapshot = state.snapshot(trainer, copy=False)
    write_index(folder, snapshot.write(folder), snapshot.common)
    fresh = Trainer(trainer.recipe)
    state.load(fresh, folder)
    return fresh.module.decoder.layers[0].mixer.dt_bias.tolist()


def test_loading_is_not_followed_by_initialising(tmp_path):
    assert on_ranks(1, _save_before_any_step, ["training.precision=bf16"], tmp_path) == [[0.125] * 8]


def _documents_through_the_model(trainer):
    model, lengths = trainer.module, [1, 1, 2, 0, 64, 65]
    for index in (0, 1, 3):
        randomized(model.decoder.layers[index].mixer).out_proj.weight.data *= 0.002
    model.decoder.layers[4].self_attention.linear_qkv.weight.data *= 10
    tokens = torch.randint(256, (1, sum(lengths)))
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=edges, cu_seqlens_kv=edges)
    alone = torch.cat([model(document, None, None) for document in tokens.split(lengths, 1) if document.numel()], 1)
    torch.testing.assert_close(model(tokens, None, None, packed_seq_params=packing), alone, rtol=1e-4, atol=1e-5)
    assert (model(tokens, None, None) - alone).abs().max() > 1e-2


@pytest.mark.each_megatron
def test_packed_documents_stay_apart_through_the_whole_model():
    on_ranks(1, _documents_through_the_model)


def _saved_bytes(trainer):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        trainer.module(torch.zeros(4, 192, dtype=torch.long), None, None)
    return sum(sizes)


@pytest.mark.each_megatron
def test_recompute_saves_memory():
    (plain,), (recomputed,) = (on_ranks(1, _saved_bytes, [f"training.recompute={on}"]) for on in ("false", "true"))
    assert recomputed < plain / 4


def _backends_selected(trainer):
    chosen, resolve = [], dispatch.resolve
    dispatch.resolve = lambda name, request: (
        chosen.append((request.operator, Backend.of(name).name)) or resolve(name, request)
    )
    trainer.module(torch.zeros(1, 2, dtype=torch.long), None, None)
    return set(chosen)


def test_the_recipes_backend_reaches_every_operator():
    (chosen,) = on_ranks(1, _backends_selected, ["kernels.backend=reference"])
    assert chosen == {
        (name, "reference")
        for name in ("causal_conv", "ssd", "selective_scan", "modal_conv", "gated_rms_norm", "attention")
    }


def _count(trainer):
    return {name: count_parameters(load_recipe(name, ["data.path=corpus"])) for name in shipped_recipes()}


def _transformers_count(family, **config):
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config))
    return sum(parameter.numel() for parameter in model.parameters())


def _striped_hyena_counts(d=4096):
    """From the shapes in togethercomputer/stripedhyena and Zymrael/vortex."""
    hyena = 4 * d * d + 4 * d + 3 * d * 4 + d + 2 * d * 2 * 2
    first = 2 * 32000 * d + 65 * d + 32 * 3 * d * 14336 + 16 * (hyena + 2 * d * d + 2 * d * 1024)
    filters = 256 * 7 + (256 * 128 + d) + (2 * d * 16 + d)
    second = 512 * d + 65 * d + 32 * (3 * d * 11264 + 4 * d * d + d) + 27 * 3 * d * 3 + 9 * filters
    return {"stripedhyena-7b": first, "evo2-7b": second}


def test_full_size_recipes_have_the_published_parameter_counts():
    (counts,) = on_ranks(1, _count)
    print(counts)
    expected = _striped_hyena_counts()
    for name, (layers, size) in {"130m": (24, 768), "370m": (48, 1024), "2.7b": (64, 2560)}.items():
        shape = {"num_hidden_layers": layers, "hidden_size": size, "num_heads": size // 32, "n_groups": 1}
        expected[f"mamba2-{name}"] = _transformers_count("mamba2", vocab_size=50288, tie_word_embeddings=True, **shape)
    expected["mamba-2.8b"] = _transformers_count("mamba", vocab_size=50280, hidden_size=2560, num_hidden_layers=64)
    pattern = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
    expected["nemotron-h-8b"] = _transformers_count("nemotron_h", hybrid_override_pattern=pattern)
    falcon = {"vocab_size": 32784, "hidden_size": 1024, "num_hidden_layers": 36, "intermediate_size": 2048}
    falcon |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "mamba_n_heads": 24}
    expected["falcon-h1-0.5b"] = _transformers_count("falcon_h1", mamba_d_ssm=1536, mamba_d_state=128, **falcon)
    assert expected["falcon-h1-0.5b"] == 521_411_104
    expected["qwen3-next-80b-a3b"] = _transformers_count("qwen3_next")
    assert expected["qwen3-next-80b-a3b"] == 79_674_391_296
    expected["mamba2-370m-1m-context"] = expected["mamba2-370m"] - (50288 - 256) * 1024
    assert {name: counts[name] for name in expected} == expected
    assert counts["shakespeare"] <= 800_000


def _save_parametrized(trainer):
    mixer = mixer_of(trainer, Mamba2Config(state_size=2, head_dim=4))
    torch.nn.utils.parametrize.register_parametrization(mixer.out_proj, "weight", torch.nn.Identity())
    with pytest.raises(ValueError, match=r"out_proj\.weight is wrapped or parametrized"):
        mixer.sharded_state_dict()


def test_a_parametrized_projection_is_not_saved_as_if_it_were_whole():
    on_ranks(1, _save_parametrized)
