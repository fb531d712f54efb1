import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from megatron.core.tensor_parallel import layers

from ssm_megatron import apex, platforms
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train
from support import apex_stand_in
from support.ranks import run_ranks
from support.runs import QUICK, assert_same_run, command, metrics, run
from support.scripts import EXAMPLES, figures

SHORT = ["training.steps=4", "training.schedule=constant"]
PARTS = {"adam", "norms", "gradient_accumulation"}


@pytest.fixture(scope="module")
def without_apex(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), *SHORT)


def _train_with_apex(site, overrides):
    sys.path.insert(0, site)
    apex.platforms = SimpleNamespace(current=lambda: platforms.CUDA)
    # As if it had been there when Megatron was imported.
    layers.fused_weight_gradient_mlp_cuda = importlib.import_module("fused_weight_gradient_mlp_cuda")
    layers._grad_accum_fusion_available = True
    train(plan_job(load_recipe("tiny-mamba2", [*QUICK, *SHORT, *overrides], 1)))
    return set(sys.modules["apex"].calls)


@pytest.mark.slow
@pytest.mark.each_megatron
def test_parts_are_used_unless_switched_off_and_checkpoints_move(without_apex, tmp_path):
    site, output = apex_stand_in.write(tmp_path / "site", compiled=True), f"output={tmp_path / 'run'}"
    for steps, off in enumerate([set(), {"adam"}, {"norms", "gradient_accumulation"}], start=2):
        overrides = [output, f"training.steps={steps}", *(f"kernels.apex.{part}=false" for part in off)]
        assert run_ranks(1, _train_with_apex, site, overrides) == [PARTS - off]
    assert_same_run(metrics(tmp_path / "run"), without_apex)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_python_only_apex_does_not_break_a_run(without_apex, tmp_path):
    site = apex_stand_in.write(tmp_path / "site", compiled=False)
    result = command(
        "train", "tiny-mamba2", *QUICK, *SHORT, "output=run", cwd=tmp_path, env=os.environ | {"PYTHONPATH": site}
    )
    assert result.returncode == 0 and "apex" not in result.stdout, result.stderr
    assert_same_run(metrics(tmp_path / "run"), without_apex)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["python-only", "unrelated"])
@pytest.mark.thorough("unrelated")
def test_a_script_that_imported_megatron_first_is_not_broken_either(kind, tmp_path):
    site = apex_stand_in.write(tmp_path, compiled=False)
    if kind == "unrelated":
        (tmp_path / "apex/optimizers.py").unlink()
    program = (
        f"import sys; sys.path.append({str(EXAMPLES)!r}); import pretrain_stock, ssm_megatron_patches\n"
        "ssm_megatron_patches.apply(layers={0: 'mamba2'}); import apex; pretrain_stock.main()"
    )
    job = {"PYTHONPATH": site, "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    words = [sys.executable, "-W", "ignore", "-c", program, "--gpt", "--train-iters", "1"]
    assert len(figures(subprocess.check_output(words, env=os.environ | job, text=True, timeout=300))) == 1


def test_a_part_that_is_asked_for_must_be_there(tmp_path):
    with pytest.raises(UserError, match=r"kernels\.apex\.norms is true, but fused_layer_norm_cuda is not installed"):
        plan_job(load_recipe("tiny-mamba2", [f"output={tmp_path}", "kernels.apex.norms=true"]))
