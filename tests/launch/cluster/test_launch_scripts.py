"""The launch scripts, as far as they can be run without their clusters."""

import itertools
import os
import re
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from ruamel.yaml import YAML

from soak._network import PATH, SCRIPTS
from ssm_megatron_launch.cluster import save_timer
from ssm_megatron_launch.cluster.exits import MISTAKE, STOPPED
from ssm_megatron_launch.cluster.nodes import Nodes
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.stored import saved_steps
from ssm_megatron_launch.train.loop import train
from support.ranks import run_ranks
from support.runs import QUICK


def test_shellcheck_finds_nothing():
    scripts = sorted(SCRIPTS.glob("*.sh"))
    assert len(scripts) >= 5 and all(os.access(script, os.X_OK) for script in scripts)
    result = subprocess.run(["shellcheck", *scripts], env={"PATH": PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("torchrun.sh", "NNODES=2 needs NODE_RANK and MASTER_ADDR"),
        ("elastic.sh", "MASTER_ADDR"),
        ("slurm.sh", "sbatch"),
        ("kubernetes.sh", "JOB_COMPLETION_INDEX"),
    ],
)
def test_a_script_names_what_it_lacks(script, message):
    environment = {"PATH": PATH, "NNODES": "2"}
    result = subprocess.run([SCRIPTS / script, "tiny-mamba2"], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr


@pytest.mark.parametrize(
    ("count", "node_rank", "endpoint", "message"),
    [
        ("two", None, "a", "not 'two'"),
        ("4:2", None, "a", "a range such as 2:4"),
        ("2:4", 0, "a", "elastic"),
        ("2", 2, "a", "counts from 0"),
        ("2", 0, None, "need --rdzv-endpoint"),
        ("2", 0, "a:port", "HOST:PORT"),
    ],
)
def test_impossible_nodes_are_refused(count, node_rank, endpoint, message):
    with pytest.raises(UserError, match=message):
        Nodes.parse(count, node_rank, endpoint, ranks_each=1)


def _under_slurm(folder, **programs):
    """The environment of a job, with these shell scripts as programs."""
    scontrol = 'if [ "$1" = show ]; then echo localhost; else echo "$@"; fi'
    for name, text in (programs | {"scontrol": scontrol}).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "localhost", "PATH": f"{folder}{os.pathsep}{PATH}"}


@pytest.mark.slow
def test_slurm_requeues_a_stop_always_a_failure_a_few_times_and_a_mistake_never(tmp_path):
    """Slurm's two commands are stood in for. The first attempt runs the real agent, and the others just a status."""
    slurm = _under_slurm(tmp_path, srun='[ -z "$STATUS" ] || exit "$STATUS"; shift 2; SLURM_NODEID=0 exec "$@"')

    def attempt(status):
        environment = slurm | {"MAX_RESTARTS": "1", "STATUS": str(status)}
        words = [SCRIPTS / "slurm.sh", "no such recipe"]
        return subprocess.run(words, env=environment, cwd=tmp_path, capture_output=True, text=True)

    real = attempt("")
    assert (real.returncode, real.stdout) == (2, "") and "no recipe file no such recipe" in real.stderr
    for status, is_requeued in [(1, True), (75, True), (137, True), (1, False), (75, True), (0, False)]:
        result = attempt(status)
        assert (result.returncode, result.stdout) == (status, "requeue 7\n" * is_requeued)


@pytest.mark.parametrize("status", [STOPPED, 137])
def test_sigterm_to_the_slurm_script_alone_waits_for_a_save_and_ends_the_job(tmp_path, status):
    saving = f"trap 'sleep 0.2; echo saved; exit {status}' USR1; echo $$ > p; mv p pid"
    saving += "; for i in $(seq 300); do sleep 0.1; done"
    environment = _under_slurm(
        tmp_path, srun=saving, scancel='[ "$2 $3" = "--signal=USR1 7" ] && kill -USR1 $(cat pid)'
    )
    words = [SCRIPTS / "slurm.sh", "tiny-mamba2"]
    with subprocess.Popen(words, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        while script.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.02)
        script.terminate()
        assert (script.communicate()[0], script.returncode) == ("saved\n", status)
    assert not list(tmp_path.glob("*.failures"))


def test_slurm_asks_for_all_of_a_nodes_memory():
    header = (SCRIPTS / "slurm.sh").read_text().partition("\nset ")[0]  # sbatch reads no further
    assert {"--exclusive", "--mem=0"} <= set(re.findall(r"^#SBATCH (\S+)$", header, re.MULTILINE))


@pytest.mark.parametrize(
    ("script", "given", "passed"),
    [
        ("slurm.sh", None, ["30"]),
        ("slurm.sh", "", []),
        ("torchrun.sh", None, []),
        *((script, "5", ["5"]) for script in ("slurm.sh", "torchrun.sh", "elastic.sh", "kubernetes.sh")),
    ],
)
def test_scripts_pass_on_how_often_to_save(tmp_path, script, given, passed):
    environment = _under_slurm(tmp_path, **dict.fromkeys(("srun", "ssm-megatron"), 'echo "$@"'))
    environment |= {"NNODES": "1", "MASTER_ADDR": "localhost", "JOB_COMPLETION_INDEX": "0"}
    environment |= {} if given is None else {"SAVE_MINUTES": given}
    printed = subprocess.check_output([SCRIPTS / script, "tiny-mamba2"], env=environment, cwd=tmp_path, text=True)
    assert re.findall(r"--save-minutes (\S+)", printed) == passed


def _train_by_the_clock(folder):
    """Only the second rank's clock runs, a minute each time that it is read."""
    minutes = itertools.count(step=60 * dist.get_rank())
    save_timer.time = SimpleNamespace(monotonic=lambda: next(minutes))
    save_timer.ask_ranks_to_save_every(3)
    settings = [*QUICK, f"output={folder}", "parallel.context=2", "checkpoint.every=4", "checkpoint.keep=null"]
    train(plan_job(load_recipe("tiny-mamba2", settings, 2)))


@pytest.mark.slow
def test_all_ranks_save_when_the_last_checkpoint_is_old_to_one(tmp_path):
    run_ranks(2, _train_by_the_clock, tmp_path)
    assert saved_steps(tmp_path) == [3, 4, 7, 8]
    with pytest.raises(UserError, match="must be above 0"):
        save_timer.ask_ranks_to_save_every(0)


def test_the_kubernetes_manifest_fits_the_script_and_the_statuses():
    service, job = YAML(typ="safe").load_all(SCRIPTS / "kubernetes.yaml")
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert int(variables["NNODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert variables["MASTER_ADDR"] == f"{name}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    assert container["command"][0].endswith("/launch/kubernetes.sh")
    assert "memory" in container["resources"]["requests"] and float(variables["SAVE_MINUTES"]) > 0
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {rule["action"]: rule["onExitCodes"]["values"] for rule in rules} == {
        "FailJob": [MISTAKE],
        "Ignore": [STOPPED],
    }
    ranks = job["spec"]["completions"] * container["resources"]["limits"]["nvidia.com/gpu"]
    load_recipe(container["args"][0], container["args"][1:], ranks)
