"""Training on the npu backend: on CPU tensors, and on a simulated device of type "npu"."""

import collections
import functools
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import ssm_megatron_patches
from ssm_megatron import platforms
from ssm_megatron.parallel import ContextParallel
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train as train_job
from ssm_megatron_launch.train.trainer import Trainer
from ssm_megatron_patches.devices import npu
from support.ascend import operators, wheel
from support.ascend.documented import documented
from support.problems import DECAYS, delta_problem, mamba3_problem
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, layout, run, training_samples
from support.scripts import assert_same_figures, train
from support.sharded import check_sharded
from support.simulator import device
from support.steps import check_steps, stepper
from support.targets import Target

SHORT = ["training.steps=3", "training.global_batch_size=2", "training.validation_samples=2"]
# What Megatron itself uses and Ascend's pages leave out. docs/devices.md lists the same.
MEGATRONS_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
MEGATRONS_OWN = {
    ("moe", "gather", "bfloat16"),
    ("moe", "index_add_", "bfloat16"),
    ("moe", "scatter_", "float32"),
    ("step", "_amp_foreach_non_finite_check_and_unscale_", "float32"),
}
EVERY_LAYER = [
    "model.layers=MYYYY-S*E",
    "model.hidden_size=32",
    "model.mamba2.ssm_size=32",
    "model.mamba2.head_dim=8",
    "model.mamba2.groups=2",
    "model.hyena.filter=[modal,short,medium,implicit]",
    "model.moe.experts=2",
    "model.moe.size=16",
]
OTHER_LAYERS = [
    "model={layers: GPLT-PL*E, hidden_size: 32, norm_zero_centered: true, prediction: {layers: G}}",
    "model.gated_delta={key_heads: 1, value_heads: 2, key_head_dim: 8, value_head_dim: 8}",
    "model.gated_delta={decay: channel, decay_rank: 4, gate: sigmoid, gate_rank: 4}",
    "model.mamba3={state_size: 8, head_dim: 8, rank: 2, output_norm: true}",
    "model.side_by_side={mamba2: {state_size: 8, head_dim: 8}, mamba2_out_multiplier: 0.5}",
    "model.side_by_side.attention={heads: 2, rope_fraction: 1, window: [8, null], output_gate: true, qk_norm: head}",
    "model.attention={kv_heads: null, rope_fraction: 0, kv_rank: 8, q_rank: 8, shared_key_dim: 2, value_dim: 4}",
    "model.mlp={size: 16, norm_position: after, gate_multiplier: 2}",
    "model.moe={experts: 2, size: 16, latent_size: 8, shared_size: 8, shared_gate: true, aux_loss_weight: 0}",
]


@pytest.fixture(scope="module")
def on_torch(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), *SHORT, "kernels.backend=torch", recipe="tiny-hybrid")


@pytest.mark.slow
@pytest.mark.ascend
def test_tiny_hybrid_gives_the_torch_backends_loss(on_torch, tmp_path):
    settings = [*SHORT, "kernels.backend=npu", *layout(tensor=2, context=2)]
    assert_same_run(run(tmp_path, *settings, recipe="tiny-hybrid"), on_torch)


@pytest.mark.slow
def test_a_simulated_device_trains_and_resumes(tmp_path):
    """Each of the two pipeline stages has a short convolution and a side-by-side layer."""
    model = [*OTHER_LAYERS, "model.layers=PLMYG-TS*EPL", "model.mamba2.head_dim=8"]
    small = [*SHORT, "checkpoint.every=2", "kernels.self_test=false", *model]
    hybrid, folder = functools.partial(run, recipe="tiny-hybrid"), tmp_path / "npu"
    hybrid(folder, *small, *layout(tensor=2, context=2, sequence=True), device="npu")
    shutil.rmtree(folder / "checkpoints/step-00000003")
    assert_same_run(hybrid(folder, *small, *layout(pipeline=2), device="npu"), hybrid(tmp_path / "cpu", *small))


def _wrong_device(folder):
    if dist.get_rank() == 1:
        right = operators.IMPLEMENTATIONS["npu_swiglu"]
        operators.IMPLEMENTATIONS["npu_swiglu"] = lambda self, dim=-1: right(self.flip(dim), dim)
    with pytest.raises(UserError, match=r"(?s)self-test failed.*swiglu +float32.*FAILED rank 1: wrong: y"):
        train_job(plan_job(load_recipe("tiny-mamba2", [*QUICK, f"output={folder}"], 2)))


@pytest.mark.slow
def test_a_wrong_device_stops_the_run_before_it_writes(tmp_path):
    run_ranks(2, _wrong_device, tmp_path / "run", device="npu")
    assert not (tmp_path / "run").exists()


def test_a_grafted_script_runs_on_a_simulated_device():
    flags = "--hybrid-override-pattern MS*Y --position-embedding-type rope --train-iters 2"
    assert_same_figures(train(flags, cp=2, device="npu"), train(flags))


def _record_a_step(folder, overrides):
    """The operators and types of the layers' forward and backward passes, and of the whole step."""
    recipe = load_recipe("tiny-hybrid", [*QUICK, *SHORT, *overrides, f"output={folder}"], dist.get_world_size())
    inside, seen = [], collections.defaultdict(set)

    def record(name, tensors):
        tensors = [t for t in tensors if t.is_floating_point() or t.is_complex()] or tensors  # not the indices
        seen[inside[-1] if inside else "step"] |= {(name, str(t.dtype).removeprefix("torch.")) for t in tensors}

    def enter(kind, layer, arguments, options):
        inside.append(kind)
        if layer.layer_number == 1:  # backward leaves the layers here
            (arguments[0] if arguments else options["hidden_states"]).register_hook(lambda _: inside.clear())

    def leave(kind, layer, arguments, result):
        inside.clear()
        (result[0] if isinstance(result, tuple) else result).register_hook(lambda _: inside.append(kind))

    with megatron_groups(recipe):
        samples = training_samples(recipe, folder)
        trainer = Trainer(recipe)
        for layer, kind in zip(trainer.module.decoder.layers, recipe.model.layers, strict=True):
            layer.register_forward_pre_hook(functools.partial(enter, kind), with_kwargs=True)
            layer.register_forward_hook(functools.partial(leave, kind))
        with device.recording(record):
            trainer.step(1, samples)
    return dict(seen), dict(operators.calls)


def assert_documented(seen):
    used = {(kind, *call) for kind, calls in seen.items() for call in calls if call[0] != device.READ}
    assert not {dtype for _, _, dtype in used} & {"float64", "complex64", "complex128"}
    undocumented = {(kind, name, dtype) for kind, name, dtype in used if dtype not in documented(name)}
    left = sorted(call for call in undocumented - MEGATRONS_OWN if call[1] not in MEGATRONS_COLLECTIVES)
    assert not left, str(left)
    # Megatron's MoE reads the number of tokens for each expert, on any device.
    assert {kind for kind, calls in seen.items() if any(name == device.READ for name, _ in calls)} == {
        "step",
        "moe",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["training.precision=bf16", "data.pack=true", *layout(context=2, context_layout="zigzag_per_document")],
        ["training.precision=fp16", "model.mamba2.groups=1", *layout(tensor=2, sequence=True)],
    ],
    ids=["bf16-packed-cp", "fp16-tp"],
)
def test_a_step_uses_only_documented_operators_and_types(overrides, tmp_path, short_documents):
    (seen, calls), _ = run_ranks(
        2, _record_a_step, tmp_path, [*EVERY_LAYER, *overrides, f"data.path={short_documents}"], device="npu"
    )
    assert seen.keys() == {"mamba2", "mamba1", "hyena", "attention", "mlp", "moe", "step"}
    assert calls.keys() == operators.IMPLEMENTATIONS.keys()
    assert_documented(seen)


@pytest.mark.slow
def test_the_other_layers_use_only_documented_operators_and_types(tmp_path, short_documents):
    overrides = [*OTHER_LAYERS, "training.precision=bf16", "data.pack=true", f"data.path={short_documents}"]
    (seen, _), _ = run_ranks(2, _record_a_step, tmp_path, [*overrides, *layout(context=2)], device="npu")
    assert seen.keys() >= {"gated_delta", "mamba3", "short_conv", "side_by_side"}
    assert_documented(seen)


def _record_delta_rules():
    used = set()

    def record(name, tensors):
        tensors = [t for t in tensors if t.is_floating_point()] or tensors
        used.update((name, str(t.dtype).removeprefix("torch.")) for t in tensors)

    cp = ContextParallel(dist.group.WORLD, "zigzag")
    for decay in DECAYS:
        check_sharded(delta_problem(documents=[21, 3], decay=decay), "zigzag", "npu", torch.bfloat16, device="npu")
        problem = delta_problem(1, 12, decay=decay, states=False, cp=cp, chunk_size=4).rounded(torch.bfloat16)
        leaves = {name: t.to("npu").requires_grad_() for name, t in problem.tokens.items()}
        with device.recording(record):
            y, _ = problem.operator(**leaves, **problem.options)
            torch.autograd.grad(y, list(leaves.values()), y)
    return used


@pytest.mark.slow
def test_the_delta_rule_uses_only_documented_operators_and_types():
    used, _ = run_ranks(2, _record_delta_rules, device="npu")
    assert ("baddbmm", "float32") in used
    assert {(name, dtype) for name, dtype in used if dtype not in documented(name)} == set()


def _record_mamba3():
    """With what a training step leaves out: states, a mask and decoding."""
    used, mask = set(), torch.arange(24)[None] > 1

    def record(name, tensors):
        tensors = [t for t in tensors if t.is_floating_point()] or tensors
        used.update((name, str(t.dtype).removeprefix("torch.")) for t in tensors)

    for ranks in (None, 2):
        problem = mamba3_problem(documents=[21, 3], R=ranks, chunk_size=4, mask=mask).rounded(torch.bfloat16)
        check_sharded(problem, "zigzag", "npu", torch.bfloat16, device="npu")
        leaves = {name: t.to("npu").requires_grad_() for name, t in (problem.tokens | problem.shared).items()}
        with device.recording(record):
            results = problem.operator(**leaves, **problem.options)
            torch.autograd.grad(results, list(leaves.values()), results)
        problem = mamba3_problem(2, 2, R=ranks)
        check_steps(problem, Target("npu", "npu"), torch.bfloat16)
        step = stepper(problem.rounded(torch.bfloat16), Target("npu", "npu"), [3, -1, 1])[1]
        with device.recording(record):
            step(0)
    return used


@pytest.mark.slow
def test_mamba3_uses_only_documented_operators_and_types():
    used, _ = run_ranks(2, _record_mamba3, device="npu")
    assert ("cos", "float32") in used
    assert sorted((name, dtype) for name, dtype in used if dtype not in documented(name)) == []


def test_the_adaptation_names_only_what_torch_npu_has():
    used = {*npu.SAME_NAMES, "device", "manual_seed", "initial_seed", "get_rng_state", "set_rng_state"}
    assert used <= set(wheel.exported("torch_npu/npu/__init__.py"))


def _patched_beside(loaded):
    sys.modules.update(dict.fromkeys(loaded, sys))
    with ssm_megatron_patches.apply():
        assert platforms.current() is platforms.NPU
        return {entry.target for entry in ssm_megatron_patches.status()}


def test_what_mindspeed_or_transfer_to_npu_has_adapted_is_left_alone():
    transfer, targets = (
        "torch_npu.contrib.transfer_to_npu",
        functools.partial(run_ranks, 1, _patched_beside, device="npu"),
    )
    (alone,), (beside_transfer,), (beside_mindspeed,) = map(
        targets, ([], [transfer], [transfer, "mindspeed.patch_utils"])
    )
    assert {"torch.cuda:current_device", "torch:Tensor.to"} <= alone - beside_transfer
    assert {"torch:Tensor.type", "torch.distributed:all_reduce"} <= beside_transfer - beside_mindspeed
    assert not any(target.startswith("torch") for target in beside_mindspeed)
