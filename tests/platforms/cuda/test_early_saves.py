"""A checkpoint from before the first update holds a new optimizer, whichever Adam that is."""

import sys

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule

import ssm_megatron_patches
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train
from support import apex_stand_in
from support.ranks import run_ranks
from support.runs import QUICK, metrics, run
from support.simulator import device

pytestmark = pytest.mark.each_megatron
FORMATS = ("fully_reshardable", "dp_reshardable")


class Learner:
    def __init__(self, seed, dtype, **settings):
        torch.manual_seed(seed)
        self.dtype, sharded = dtype, settings.get("use_distributed_optimizer", False)
        self.module = MegatronModule(config := TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1))
        self.module.linear = torch.nn.Linear(8, 8).to("cuda", dtype)
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded)
        self.model = DistributedDataParallel(config, ddp, self.module)
        settings = OptimizerConfig(lr=0.1, bf16=dtype == torch.bfloat16, params_dtype=dtype, **settings)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def state(self, form, is_loading=False):
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True), "distrib_optim_sharding_type": form}
        state = {"model": self.module.sharded_state_dict(metadata=metadata)}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    def load(self, folder, form):
        state = dist_checkpointing.load(self.state(form, is_loading=True), folder)
        self.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def weights_after_two_steps(self):
        for _ in range(2):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            self.module.linear(torch.eye(8, device="cuda", dtype=self.dtype)).square().sum().backward()
            self.model.finish_grad_sync()
            assert self.optimizer.step()[0]
        return self.module.linear.weight.cpu()


def _save_and_load_each_optimizer(folder, adam):
    if adam == "apex":
        sys.path.insert(0, apex_stand_in.write(folder / "site", compiled=True))
    sharded = {"use_distributed_optimizer": True}
    cases = [(FORMATS[0], dtype, {}) for dtype in (torch.float32, torch.bfloat16)]
    cases += [(form, torch.bfloat16, sharded) for form in FORMATS]
    if adam == "transformer_engine":
        own_weights = {"use_precision_aware_optimizer": True, "store_param_remainders": False}
        cases.append((FORMATS[0], torch.bfloat16, sharded | own_weights | {"exp_avg_dtype": torch.bfloat16}))
    with ssm_megatron_patches.adapt():
        parallel_state.initialize_model_parallel()
        for number, (form, dtype, settings) in enumerate(cases):
            never_saved, saved, loaded = (Learner(seed, dtype, **settings) for seed in (0, 0, 1))
            assert type(saved.optimizer.optimizer).__module__.startswith(adam)
            (checkpoint := folder / str(number)).mkdir()
            dist_checkpointing.save(saved.state(form), str(checkpoint))
            loaded.load(str(checkpoint), form)
            expected = never_saved.weights_after_two_steps()
            assert torch.equal(saved.weights_after_two_steps(), expected), (form, dtype, settings)
            assert torch.equal(loaded.weights_after_two_steps(), expected), (form, dtype, settings)
        (optimizer,) = Learner(0, torch.bfloat16, **sharded).optimizer.chained_optimizers
        optimizer.save_parameter_state(str(folder / "legacy.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("adam", ["transformer_engine", "apex", "torch"])
def test_megatrons_optimizers_save_and_load_before_their_first_step(adam, tmp_path):
    engine = adam == "transformer_engine"
    run_ranks(1, _save_and_load_each_optimizer, tmp_path, adam, device="cuda", transformer_engine=engine)


def _train_on_own_device(overrides):
    used = set()
    with device.recording(lambda name, tensors: used.update(tensor.device.index for tensor in tensors)):
        train(plan_job(load_recipe("tiny-mamba2", overrides, dist.get_world_size())))
    assert used == {dist.get_rank()}  # a tensor on another's GPU would cost a context there


@pytest.mark.slow
def test_a_run_that_overflows_at_once_saves_and_resumes(tmp_path):
    settings = [*QUICK, "training.precision=fp16", "training.schedule=constant", "training.warmup_fraction=0"]
    settings += ["model.init_std=0.05", "data.sequence_length=2", "training.global_batch_size=2", "parallel.tensor=2"]
    for steps in (1, 6):
        overrides = [*settings, "kernels.backend=torch", f"training.steps={steps}", f"output={tmp_path / 'cuda'}"]
        run_ranks(2, _train_on_own_device, overrides, device="cuda", transformer_engine=True)
    found, expected = metrics(tmp_path / "cuda"), run(tmp_path / "cpu", *settings, "training.steps=6")
    assert found[0]["grad_norm"] is None and found[-1]["grad_norm"] is not None
    assert [step["loss"] for step in found] == pytest.approx([step["loss"] for step in expected], abs=2e-3)
