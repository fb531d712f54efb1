"""The estimate, on kernels whose costs are known by construction. Triton's mode is fixed, so they compile elsewhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import figures
from benchmarks.estimate import h100
from support.estimated import LENGTHS, SCATTERS

ROOT = Path(__file__).parents[2]


def _python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def _cycles(launches):
    (launch,) = launches
    return (launch["milliseconds"] - h100.LAUNCH_MS) * h100.CYCLES_A_MS


@pytest.fixture(scope="module")
def found():
    done = _python("-m", "support.estimated")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_loops_follow_a_table_and_bytes_follow_masks(found):
    (launch,) = found["ragged"]["low"]  # the table's upload is not counted
    assert launch["facts"]["bytes"] == pytest.approx(4 * (96 * sum(LENGTHS) + (128 + 1) * len(LENGTHS)), abs=4)


def test_integers_are_computed_as_the_gpu_would(found):
    def quotient(a, b):  # toward zero
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    def sector(thread, small, large):
        remainder = thread * small - 13 * quotient(thread * small, 13)
        mixed = abs(quotient((thread - 60) * 977, small)) + max(remainder, -3) + ((thread - 9) * small >> 3)
        wide = (large * thread >> 7) + quotient(large, thread + 3) + (11 if large * thread > 2**34 else thread ^ 21)
        return (mixed + wide) % 2**20

    assert found["scattered"] == [sorted({sector(thread, *pair) for thread in range(128)}) for pair in SCATTERS]


def test_tensor_cores_work_at_their_peak_rate(found):
    multiply_adds = 8 * 101 * 64**3  # on each multiprocessor
    assert found["crowded"]["low"][0]["busy"]["tensor"] * h100.CYCLES_A_MS == pytest.approx(multiply_adds / 2048)


def test_a_loop_waits_for_each_turns_loads_unless_it_is_pipelined(found):
    def waits(name):
        added = h100.LATENCIES["high"] - h100.LATENCIES["low"]
        return (_cycles(found[name]["high"]) - _cycles(found[name]["low"])) / added

    assert waits("chase") == pytest.approx(100)
    assert waits("waiting") >= 101 > 2 * waits("pipelined") >= 2


def test_resident_programs_hide_each_others_waits(found):
    assert 1 < _cycles(found["crowded"]["high"]) / _cycles(found["waiting"]["high"]) < 8 / 2


@pytest.mark.parametrize(
    ("warps", "registers", "shared", "resident"),
    [(4, 255, 0, 2), (8, 129, 0, 1), (1, 72, 0, 28), (1, 16, 0, 32), (4, 16, 0, 16), (4, 16, 76 * 1024, 2)],
)
def test_resident_programs(warps, registers, shared, resident):
    assert h100.resident_programs(warps, registers, shared) == resident


def test_a_tuned_copy_takes_its_best_configuration_and_pays_for_its_hook(found):
    hook, launch = found["tuned"]["low"]
    assert (hook["name"], hook["facts"]["bytes"]) == ("torch zero_", 2**30)
    assert launch["facts"]["programs"] == 2**18
    assert launch["milliseconds"] == pytest.approx(h100.LAUNCH_MS + 2**31 / h100.MEMORY_BYTES_A_MS)


def test_a_loop_that_data_ends_is_refused(found):
    assert found["refusal"] == "no estimate for until_small: a loop depends on data"


@pytest.mark.slow
@pytest.mark.thorough
def test_rehearsal(tmp_path):
    done = _python("-m", "benchmarks", "estimate", "--toy", "--here", "--output", str(tmp_path))
    assert done.returncode == 0, done.stderr
    rows = figures.read(tmp_path / "estimate.jsonl")
    assert [row.peer for row in rows] == [*["flash-linear-attention", "copy"] * 2, "an H100", "an H100"]
    assert all("estimated" in row.name and row.ratio for row in rows)
    assert {"slide_forward", "slide_backward"} <= {launch["name"] for launch in rows[0].details["ours"]}
