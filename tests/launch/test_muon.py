"""`training.optimizer: muon`: its step against the definition, and whole runs against one rank's."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ssm_megatron.mcore.muon import homes, sharded
from ssm_megatron.mixers import ParameterSpec, Split
from ssm_megatron.mixers.declared import DeclaredParameters
from ssm_megatron.mixers.registry import BUILT_IN
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.plug_ins import write_package
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, layout, run, stored_tensors, training_samples

MUON = [
    "training={optimizer: muon, steps: 3, global_batch_size: 4, validation_samples: 2}",
    "data.sequence_length=16",
    "checkpoint.every=1",
    "kernels.backend=torch",
    "model={hidden_size: 16, tie_embeddings: false, mamba2: {head_dim: 8, state_size: 4}, mlp: {size: 12}}",
    "model.moe={experts: 4, size: 6, shared_size: 10, shared_gate: true, latent_size: 8}",
    "model.attention={heads: 4, kv_heads: 1, head_dim: 4}",
]
HYBRID = [*MUON, "model.layers=M*E-"]
OTHERS = [*MUON, "model.layers=SY*G", "model.prediction={depth: 1, layers: Y}", "model.mamba1.state_size=4"]
OTHERS += ["model.hyena={filter: short, interleave: 4}"]
OTHERS += ["model.attention={kv_heads: 4, kv_rank: 6, shared_key_dim: 1, value_dim: 2}"]
OTHERS += ["model.gated_delta={key_heads: 2, key_head_dim: 4, value_head_dim: 6, gate_rank: 4}"]
REST = [*MUON, "model.layers=[mamba3, short_conv, side_by_side, gru]"]
REST += ["model.mamba3={head_dim: 8, state_size: 8, rank: 2}"]
REST += ["model.side_by_side={mamba2: {head_dim: 8, state_size: 4, ssm_size: 16}, attention: {heads: 2}}"]
LAST = "checkpoints/step-00000003"

# Muon's parameters, each with a letter for every row. Rows of one letter are a part.
HYBRID_PARTS = {
    "0.mixer.in_proj": "z" * 32 + "x" * 32 + "BBBBCCCCdddd",
    "0.mixer.out_proj": "o" * 16,
    "1.self_attention.linear_qkv": ("q" * 8 + "g" * 8 + "kkkkvvvv") * 2,
    "1.self_attention.linear_proj": "o" * 16,
    "2.mlp.router": "rrrr",
    "2.mlp.fc1_latent_proj": "o" * 8,
    "2.mlp.fc2_latent_proj": "o" * 16,
    **{f"2.mlp.experts.local_experts.{expert}.linear_fc1": "gggggguuuuuu" for expert in range(4)},
    **{f"2.mlp.experts.local_experts.{expert}.linear_fc2": "o" * 8 for expert in range(4)},
    "2.mlp.shared_experts.linear_fc1": "g" * 10 + "u" * 10,
    "2.mlp.shared_experts.linear_fc2": "o" * 16,
    "3.mlp.linear_fc1": "g" * 12 + "u" * 12,
    "3.mlp.linear_fc2": "o" * 16,
}
OTHER_PARTS = {
    "0.mixer.in_proj": "x" * 32 + "z" * 32,
    "0.mixer.x_proj": "dBBBBCCCC",
    "0.mixer.dt_proj": "o" * 32,
    "0.mixer.out_proj": "o" * 16,
    "1.mixer.in_proj": "22221111vvvv" * 4,
    "1.mixer.out_proj": "o" * 16,
    "2.self_attention.linear_q_proj": "q" * 16,
    "2.self_attention.linear_kv_down_proj": "lllllls",
    "2.self_attention.linear_kv_up_proj": "kkkvv" * 4,
    "2.self_attention.linear_proj": "o" * 16,
    "3.mixer.in_proj": "q" * 8 + "k" * 8 + "v" * 12 + "zzzzbbaa",
    "3.mixer.gate_proj": "o" * 12,
    "3.mixer.out_proj": "o" * 16,
    "prediction.0.join": "o" * 16,
    "prediction.0.layers.0.mixer.in_proj": "22221111vvvv" * 4,
    "prediction.0.layers.0.mixer.out_proj": "o" * 16,
}
REST_PARTS = {
    "0.mixer.in_proj": "z" * 32 + "x" * 32 + "B" * 8 + "b" * 8 + "C" * 8 + "c" * 8 + "ddddAAAAttttaa",
    "0.mixer.out_proj": "o" * 16,
    "1.mixer.in_proj": "B" * 16 + "C" * 16 + "x" * 16,
    "1.mixer.out_proj": "o" * 16,
    "2.mixer.mamba2.in_proj": "g" * 16 + "u" * 16 + "z" * 16 + "x" * 16 + "BBBBCCCCdd",
    "2.mixer.mamba2.out_proj": "m" * 16 + "s" * 16,  # its columns
    "2.mixer.attention.linear_qkv": ("q" * 8 + "k" * 8 + "v" * 8) * 2,
    "2.mixer.attention.linear_proj": "o" * 16,
    "3.mixer.in_proj": "g" * 32 + "v" * 32,
    "3.mixer.out_proj": "o" * 16,
}


@pytest.fixture(scope="module", autouse=True)
def plug_in(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    source = Path(__file__).parents[2] / "examples/min_gru/src/min_gru.py"
    write_package(site, "gru_for_muon", source.read_text(), gru="MinGru")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield


def _direction(momentum, letters):
    """Newton-Schulz, as the polynomial that it applies to each singular value."""
    if len(letters) != len(momentum):
        return _direction(momentum.T, letters).T
    direction = torch.empty_like(momentum)
    for letter in set(letters):
        rows = torch.tensor([own == letter for own in letters])
        left, values, right = torch.linalg.svd(momentum[rows], full_matrices=False)
        values = values / values.norm().clamp(min=1e-7)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        direction[rows] = 0.2 * max(momentum[rows].shape) ** 0.5 * (left * values) @ right
    return direction


def _steps_beside_the_definition(overrides, parts, folder):
    settings = "training={lr: 0.01, schedule: constant, muon_momentum: 0.8, muon_lr_multiplier: 3, clip_norm: 0.1}"
    with megatron_groups(recipe := load_recipe("tiny-mamba2", [*QUICK, *overrides, settings, f"output={folder}/run"])):
        trainer, samples = Trainer(recipe), training_samples(recipe, folder)
        found = {name.removeprefix("decoder.layers."): p for name, p in trainer.module.named_parameters()}
        expected = {name: parameter.detach().double() for name, parameter in found.items()}
        parts = {f"{name}.weight": letters for name, letters in parts.items()}
        momenta, gradients, step = dict.fromkeys(parts, 0), {}, trainer.muon.step
        groups = [
            {"params": [expected[name]], "weight_decay": 0.1 * (p.dim() > 1 and not hasattr(p, "_no_weight_decay"))}
            for name, p in found.items()
            if name not in parts
        ]
        adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-6)
        trainer.muon.step = lambda: (gradients.update({n: p.main_grad.double() for n, p in found.items()}), step())
        warnings.filterwarnings("error", "The .grad attribute", module="torch")
        for number in (1, 2, 3):
            assert trainer.step(number, samples)["grad_norm"] > 0.1
            assert torch.cat([g.flatten() for g in gradients.values()]).norm() == pytest.approx(0.1, rel=1e-4)
            for name, gradient in gradients.items():
                expected[name].grad = gradient
            adam.step()
            for name, letters in parts.items():
                momenta[name] = 0.8 * momenta[name] + 0.2 * gradients[name]
                direction = _direction(0.8 * momenta[name] + 0.2 * gradients[name], letters)
                expected[name] = (1 - 0.03 * 0.1) * expected[name] - 0.03 * direction
        torch.testing.assert_close({name: p.double() for name, p in found.items()}, expected, rtol=0, atol=2e-6)


@pytest.mark.each_megatron
@pytest.mark.parametrize(
    ("model", "parts"),
    [
        pytest.param([*HYBRID, "model.attention={kv_heads: 2, output_gate: true}"], HYBRID_PARTS, id="hybrid"),
        pytest.param(OTHERS, OTHER_PARTS, id="others"),
        pytest.param(REST, REST_PARTS, id="rest"),
    ],
)
def test_each_part_of_a_matrix_takes_muons_step_and_all_else_adamws(tmp_path, model, parts):
    run_ranks(1, _steps_beside_the_definition, model, parts, tmp_path)


def test_those_models_have_every_kind_of_layer():
    kinds = {kind for model in (HYBRID, OTHERS, REST) for kind in load_recipe("tiny-mamba2", model).model.layers}
    assert kinds > BUILT_IN.keys()


@pytest.mark.parametrize(
    ("split", "rows", "shape", "problem"),
    [
        (Split.evenly(12), (4, 4), (6, 8), "repeat to fill its 12 rows"),
        (Split.evenly(16, dim=1), (4, 4), (6, 8), "repeat to fill its 6 rows"),
        (None, (6, 0), (6, 8), "must be positive"),
        (Split({"a": 6, "b": 6}), (3, 3), (6, 8), "whose split names no parts"),
        (None, (3, 3), (6,), "is for a matrix"),
    ],
)
def test_a_mixer_whose_parts_do_not_fit_its_weight_is_refused(split, rows, shape, problem):
    class Misdeclared(DeclaredParameters):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.empty(shape))
            self._declare({"weight": ParameterSpec(split, None, rows=rows)}, 0, "")

    with pytest.raises(ValueError, match=f"weight .*{problem}"):
        Misdeclared()


def test_bfloat16_is_torchs_muon_and_float32_is_not_rounded():
    gradient, weight = torch.randn(24, 10), torch.zeros(24, 10)
    expected = -_direction(gradient.double(), "o" * 24)
    torch.testing.assert_close(sharded.direction_of(gradient.clone()).double(), expected, rtol=0, atol=1e-5)
    weight.grad = gradient.bfloat16().float()
    torch.optim.Muon([weight], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(sharded.direction_of(gradient.bfloat16()), weight.bfloat16(), rtol=2e-2, atol=0)


@pytest.mark.parametrize("ranks", [1, 3, 8, 4096])
def test_work_is_dealt_evenly_and_in_bounded_rounds(ranks):
    shapes = [(18560, 4096), (4096, 8192)] * 24 + [(512, 2048)] * 300 + [(1, 64)]
    rounds, work = homes.deal(shapes, ranks), [0] * ranks
    assert sorted(index for dealt in rounds for index, _ in dealt) == list(range(len(shapes)))
    for dealt in rounds:
        for home in {home for _, home in dealt}:
            own = [shapes[index] for index, rank in dealt if rank == home]
            assert len(own) == 1 or sum(rows * columns for rows, columns in own) <= homes.ROUND_ELEMENTS
            work[home] += sum(min(shape) ** 2 * max(shape) for shape in own)
    assert max(work) <= max(18560 * 4096**2, 1.02 * sum(work) / ranks)


@pytest.mark.parametrize("key", ["muon_momentum", "muon_lr_multiplier"])
def test_adamw_refuses_muons_keys(key):
    with pytest.raises(UserError, match=f"{key} would have no effect"):
        load_recipe("tiny-mamba2", [f"training.{key}=0.5"])


def _assert_same_state(found, expected, tolerance=1e-5):
    found, expected = stored_tensors(found / LAST), stored_tensors(expected / LAST)
    print(f"weights and moments differ by {max((found[key] - expected[key]).abs().max() for key in expected):.1e}")
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.thorough("others", "rest", "experts*")
@pytest.mark.parametrize(
    ("model", "first", "resumed"),
    [
        pytest.param(HYBRID, layout(tensor=2, data=2, sequence=True), layout(pipeline=2, context=2), id="hybrid"),
        pytest.param(OTHERS, layout(tensor=2, context=2, sequence=True), layout(pipeline=2, data=2), id="others"),
        pytest.param(REST, layout(tensor=2, data=2), layout(pipeline=2, virtual_pipeline=2, context=2), id="rest"),
        pytest.param(
            HYBRID,
            layout(tensor=2, data=2, expert=2, sequence=True),
            layout(pipeline=2, virtual_pipeline=2, context=2, expert=2),
            id="experts-split",
        ),
        pytest.param(
            HYBRID,
            layout(tensor=2, context=2, expert=4, sequence=True),
            layout(context=2, data=2, expert=2),
            id="experts-copied",
        ),
    ],
)
def test_a_run_is_one_ranks_in_any_layout_and_resumes_in_another(tmp_path, model, first, resumed):
    one, many = tmp_path / "one", tmp_path / "many"
    expected = run(one, *model)
    for sizes in (first, resumed):
        assert_same_run(run(many, *model, *sizes), expected)
        _assert_same_state(many, one)
        shutil.rmtree(many / LAST)
    with pytest.raises(UserError, match=r"training\.optimizer was muon and is adamw"):
        plan_job(load_recipe("tiny-mamba2", [*QUICK, *model, f"output={one}", "training.optimizer=adamw"]))


def _losses_work_and_state(overrides, folder):
    """In several rounds. Returns the losses, the elements orthogonalised in a step, and those of each kind of state."""
    homes.ROUND_ELEMENTS, direction_of, work = 500, sharded.direction_of, []
    sharded.direction_of = lambda part: (work.append(part.numel()), direction_of(part))[1]
    recipe = load_recipe("tiny-mamba2", [*QUICK, *overrides, f"output={folder}/run"], dist.get_world_size())
    with megatron_groups(recipe):
        trainer, samples = Trainer(recipe), training_samples(recipe, folder)
        for part in trainer.optimizer.chained_optimizers if recipe.training.precision == "fp16" else ():
            part.grad_scaler._scale.fill_(256)  # or its first steps would be spent on finding a scale
        same_batch = [samples[index % 4] for index in range(12)]
        steps = [trainer.step(number, same_batch) for number in (1, 2, 3)]
        assert all(step["grad_norm"] for step in steps)
        states = [state for part in trainer.optimizer.chained_optimizers for state in part.optimizer.state.values()]
        momenta = sum(state["exp_avg"].numel() for state in states if "exp_avg_sq" not in state)
        return torch.tensor([step["loss"] for step in steps]), sum(work) // 3, momenta


@pytest.mark.slow
@pytest.mark.thorough("*engine*", "*npu*")
@pytest.mark.parametrize(
    ("precision", "machine"),
    [
        pytest.param("bf16", {"device": "cuda"}, id="bf16"),
        pytest.param("fp16", {}, id="fp16"),
        pytest.param("bf16", {"device": "cuda", "transformer_engine": True}, id="bf16-engine"),
        pytest.param("bf16", {"device": "npu"}, id="bf16-npu"),
    ],
)
def test_replicas_share_the_work_and_the_state_in_16_bits(tmp_path, precision, machine):
    settings = [*HYBRID, "training={lr: 0.02, schedule: constant}"]
    ((expected, elements, momenta),) = run_ranks(1, _losses_work_and_state, settings, tmp_path)
    settings += [f"training.precision={precision}", *layout(data=2)]
    losses, work, held = zip(*run_ranks(2, _losses_work_and_state, settings, tmp_path, **machine), strict=True)
    print(losses, expected, work, held)
    torch.testing.assert_close(losses[0], expected, rtol=0, atol=0.03 * (expected[0] - expected[2]))
    assert sum(work) == sum(held) == elements == momenta
    assert max(work) < 0.6 * elements and max(held) < elements


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("engine", [False, True], ids=["torch", "engine"])
def test_it_resumes_exactly_beside_a_fused_adam(tmp_path, engine):
    settings = [*HYBRID, "training.precision=bf16", *layout(tensor=2, sequence=True)]
    machine = {"device": "cuda", "transformer_engine": engine}
    expected = run(tmp_path, *settings, **machine)
    state = stored_tensors(tmp_path / LAST)
    shutil.rmtree(tmp_path / LAST)
    assert_same_run(run(tmp_path, *settings, **machine), expected, tolerance=0)
    torch.testing.assert_close(stored_tensors(tmp_path / LAST), state, rtol=0, atol=0)
