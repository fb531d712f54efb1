"""`doctor`, and what a user is told of a backend that the machine lacks."""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ssm_megatron import platforms
from ssm_megatron.ops.norm import torch as norm
from ssm_megatron.ops.ssd import torch as ssd
from ssm_megatron_launch.doctor import examine
from ssm_megatron_launch.doctor.checks import check_collectives
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks
from support.runs import QUICK, command, metrics

OPERATORS = ("causal_conv", "ssd", "selective_scan", "modal_conv", "long_conv", "gated_rms_norm", "attention", "swiglu")
OPERATORS += (
    "conv_update",
    "scan_update",
    "modal_update",
    "delta_rule",
    "delta_rule_update",
    "mamba3",
    "mamba3_update",
)


@pytest.mark.slow
def test_under_torchrun_it_checks_operators_and_collectives():
    result = command("doctor", torchrun=2)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Versions") == 1
    assert re.search(r"ssd +torch +the first choice on cpu", result.stdout)
    for name in OPERATORS:
        assert re.search(rf"^  {name} +torch ", result.stdout, re.MULTILINE), name
    for check in (*OPERATORS, "scan_update, Mamba-1", "all_to_all_single", "reduce_scatter_tensor", "ssd under CP"):
        assert re.search(rf"^  {check}.* float32 .* ok$", result.stdout, re.MULTILINE), check


def test_a_wrong_or_failing_kernel_is_shown_and_the_rest_still_run(monkeypatch, capsys):
    backward = ssd.backward
    monkeypatch.setattr(ssd, "backward", lambda *a: [2 * g if i == 2 else g for i, g in enumerate(backward(*a))])
    monkeypatch.setattr(norm, "gated_rms_norm", lambda *arguments: 1 / 0)
    assert examine(backend="torch", npu_switches=[]) == 1
    report = capsys.readouterr().out
    assert re.search(r"ssd +float32 +\S+ +1.0e\+00 +1.0e-04 +FAILED wrong: d_A\n", report)
    assert "FAILED ZeroDivisionError: division by zero" in report
    assert f"15 of {15 + len(re.findall(' ok$', report, re.MULTILINE))} checks failed" in report


def _with_a_wrong_collective():
    dist.all_reduce = lambda tensor, **options: None
    return {outcome.check for outcome in check_collectives("torch", torch.device("cpu")) if not outcome.passed}


def test_a_wrong_collective_is_found():
    failed, *_ = run_ranks(3, _with_a_wrong_collective)
    assert {"all_reduce (TP)", "ssd under CP"} <= failed
    assert not failed & {"all_to_all_single (CP, TP)", "attention under CP"}


def _with_empty_buffers_lost():
    original = dist.all_to_all_single

    def faulty(received, sent, *counts, **options):
        original(received, sent, *counts, **options).wait()
        received *= len(sent) > 0
        return SimpleNamespace(wait=lambda: None)

    dist.all_to_all_single = faulty
    return {outcome.check for outcome in check_collectives("torch", torch.device("cpu")) if not outcome.passed}


def test_a_fault_that_only_the_contiguous_layout_meets_is_found():
    _, failed = run_ranks(2, _with_empty_buffers_lost)
    assert {
        "all_to_all_single, empty buffers",
        "ssd under CP, contiguous",
        "causal_conv under CP, contiguous",
    } <= failed
    assert "ssd under CP" not in failed


@pytest.mark.parametrize(
    ("timeout", "operation", "connection"),
    [(600, 544, 600), (544, 476, 544), (68.5, 68, 120), (10, 9, 120), (1e5, 17340, 7200)],
)
def test_hccl_gives_up_before_the_process_group(timeout, operation, connection):
    variables = platforms.NPU.environment(timeout, deterministic=False, tensor_parallel=False)
    assert variables == {"HCCL_EXEC_TIMEOUT": str(operation), "HCCL_CONNECT_TIMEOUT": str(connection)}


def _report():
    with contextlib.redirect_stdout(io.StringIO()) as report:
        return examine("auto", ["swiglu=false"]), report.getvalue()


def test_on_a_simulated_npu():
    ((status, report),) = run_ranks(1, _report, on_npus=True)
    assert status == 0, report
    assert all(text in report for text in ("over hccl", "npu:7", "the first choice on npu", "swiglu=false"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [["doctor", "--backend", "npu"], ["train", "tiny-mamba2", "kernels.backend=npu", "parallel.context=2"]]
)
def test_a_missing_backend_exits_with_2_and_says_what_would_work(words, tmp_path):
    result = command(*words, cwd=tmp_path, env={k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert re.search("torch-npu is not installed.*On this machine torch or reference would work", result.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_torch_npu_that_cannot_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(platforms.NPU, "_import_failure", None)
    assert platforms.current() is platforms.CPU
    with pytest.raises(UserError, match=r"importing torch_npu fails with ImportError: libhccl\.so"):
        examine("npu", [])

    (info := tmp_path / "torch_npu-1.dist-info").mkdir()  # once installed, torch itself loads it
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    result = command("doctor", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in result.stderr and "libhccl.so" in result.stderr


def test_switches_that_would_be_ignored_are_refused():
    with pytest.raises(UserError, match="the torch backend does not read them"):
        load_recipe("tiny-mamba2", ["kernels.backend=torch", "kernels.npu.fft=true"])
    with pytest.raises(UserError, match=r"did you mean npu\.triton"):
        examine("auto", ["tritn=true"])
    with pytest.raises(UserError, match="--npu would have no effect"):
        examine("auto", ["fft=true"])


@pytest.mark.slow
def test_the_launch_script_sets_up_cann_and_trains(tmp_path):
    script, setup = Path(__file__).parents[3] / "launch/ascend.sh", tmp_path / "set_env.sh"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"ASCEND_SET_ENV": str(setup), "NPUS_PER_NODE": "1", "MASTER_PORT": port, "PATH": path}
    words = [script, "tiny-mamba2", *QUICK, "training.steps=1", "output=run"]
    assert subprocess.run(words, env=environment, capture_output=True).returncode == 2
    setup.write_text(f"cd {tmp_path}")
    subprocess.run(words, env=environment, check=True, timeout=300)
    assert len(metrics(tmp_path / "run")) == 1
