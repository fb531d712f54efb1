"""The tuner. In the interpreter the kernels and the checks are real, and the tests supply the times."""

import json
import multiprocessing
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from ssm_megatron import ops
from ssm_megatron.errors import SettingsError
from ssm_megatron.ops.backends import BackendError, choices
from ssm_megatron.ops.backends.triton import trials, tuning
from ssm_megatron.ops.conv.triton.tiles import ConvTrial
from ssm_megatron.ops.delta.triton.tiles import DeltaTrial
from ssm_megatron.ops.mamba3.triton.tiles import Mamba3Trial
from ssm_megatron.ops.modal.triton.tiles import ModalTrial
from ssm_megatron.ops.norm import triton as norm
from ssm_megatron.ops.norm.triton import tiles
from ssm_megatron.ops.selective.triton.tiles import SelectiveTrial
from ssm_megatron.ops.ssd.triton.tiles import SsdTrial
from support.problems import (
    conv_problem,
    delta_problem,
    mamba3_problem,
    modal_problem,
    norm_problem,
    selective_problem,
    ssd_problem,
)
from support.targets import needs_interpreter, triton_targets

CPU = ("triton", "cpu")
TILES = (4, 8, 16)


class Bench:
    """The norm, with candidates that differ in TILE. A part takes 1 s and a TILE of 8 half that."""

    def __init__(self):
        self.timed, self.launched, self.faults, self.fastest = 0, [], {}, 8

    def table(self, width):
        return {part: [{"TILE": tile, "BLOCK_C": 32} for tile in TILES] for part in ("forward", "backward")}

    def timer(self, work):
        self.timed += 1
        work()
        return sum(0.5 if tile == self.fastest else 1 for _, tile in self.launched[-2:])

    def grid(self, real, kernel, programs):
        def launch(*arguments, **constants):
            self.launched.append(key := (kernel.__name__.removeprefix("norm_"), constants["TILE"]))
            if self.faults.get(key) == "raises":
                raise RuntimeError("out of resource: shared memory")
            real(kernel, programs - (self.faults.get(key) == "skips"))(*arguments, **constants)

        return launch

    def tiles(self, length=5, width=24):
        """Those of a checked call's forward and backward."""
        norm_problem((length, width)).check(CPU)
        return [tile for _, tile in self.launched[-2:]]


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choices, "_policy", choices.Policy())


@pytest.fixture
def small_trials(monkeypatch):
    monkeypatch.setattr(trials, "CHECKED_DOCUMENTS", (15, 1, 3))
    monkeypatch.setattr(trials, "TIMED_LENGTHS", (4, 4))
    monkeypatch.setattr(tuning, "FEWEST_TIMED_CHANNELS", 16)


@pytest.fixture
def bench(monkeypatch, tuned, small_trials):
    if torch.cuda.is_available():
        pytest.skip("Triton is compiled here, not interpreted")
    bench = Bench()
    monkeypatch.setattr(tiles, "norm_candidates", bench.table)
    monkeypatch.setattr(norm, "grid", partial(bench.grid, norm.grid))
    monkeypatch.setattr(tuning, "timer_for", lambda device: bench.timer)
    return bench


def new_process(tuning=True):
    return choices.configure(tuning)


def test_the_fastest_is_chosen_once_for_all_lengths_and_processes(bench):
    before = torch.get_rng_state()
    assert bench.tiles() == [8, 8]
    assert bench.timed == 5 and torch.equal(torch.get_rng_state(), before)
    bench.fastest = 16
    assert bench.tiles(length=9) == [8, 8]
    new_process()
    assert (bench.tiles(length=2), bench.timed) == ([8, 8], 5)
    assert bench.tiles(width=20) == [16, 16]


@pytest.mark.parametrize("change", ["gpu", "triton", "source"])
def test_another_setting_tunes_afresh(bench, monkeypatch, change):
    bench.tiles()
    bench.fastest, setting_of = 16, tuning.setting_of
    if change == "gpu":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another")
        monkeypatch.setattr(tuning, "setting_of", lambda device: setting_of(torch.device("cuda")))
    elif change == "triton":
        monkeypatch.setattr(tuning.triton, "__version__", "99.0")
    else:
        monkeypatch.setattr(tuning, "_source_digest", lambda: "edited")
    new_process()
    assert bench.tiles() == [16, 16]


@pytest.mark.parametrize(("fault", "words"), [("skips", "differs from the torch backend"), ("raises", "shared memory")])
@pytest.mark.parametrize(("part", "expected"), [("forward", [4, 8]), ("backward", [8, 4])])
def test_a_faulty_candidate_is_reported_and_never_chosen(bench, caplog, fault, words, part, expected):
    bench.faults[part, 8] = fault
    for _ in ("tuned", "cached"):
        new_process()
        caplog.clear()
        assert bench.tiles() == expected
        (line,) = [line for line in caplog.messages if "does not use" in line]
        assert f"{part} TILE=8" in line and words in line


def test_faulty_defaults_are_replaced_even_where_nothing_is_timed(bench, caplog):
    bench.faults = dict.fromkeys([("forward", 4), ("forward", 8), ("backward", 4), ("backward", 16)], "skips")
    assert (bench.tiles(width=12), bench.timed) == ([16, 8], 0)
    assert "does not use its defaults" in caplog.text and "does not use backward TILE=16" in caplog.text


def test_it_is_an_error_if_no_candidate_agrees(bench):
    bench.faults = {("backward", tile): "skips" for tile in TILES}
    with pytest.raises(BackendError, match=r"(?s)no Triton kernels for gated_rms_norm.* of 9 choices.*in d_x by"):
        bench.tiles()
    assert not choices.cache_folder().exists()


def test_a_search_ends_in_time(bench, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "SECONDS", 0)
    assert bench.tiles() == [4, 4]
    assert "ran out of time with 4 candidates left" in caplog.text
    monkeypatch.setattr(tuning, "SECONDS", 90)
    new_process()
    assert bench.tiles() == [8, 8]


def test_too_little_memory_to_tune_costs_a_warning(bench, monkeypatch, caplog):
    monkeypatch.setattr(trials, "workload", Mock(side_effect=torch.OutOfMemoryError))
    assert bench.tiles() == [4, 4]
    assert "too little memory to tune" in caplog.text and not choices.cache_folder().exists()


def test_a_failure_of_the_torch_backend_is_not_blamed_on_a_candidate(bench, monkeypatch):
    monkeypatch.setattr("ssm_megatron.ops.norm.torch.gated_rms_norm", Mock(side_effect=KeyError("no handle")))
    with pytest.raises(KeyError, match=r"(?s)no handle.*while tuning gated_rms_norm"):
        bench.tiles()


def test_deterministic_mode_goes_by_no_times(bench, monkeypatch):
    bench.tiles()
    new_process()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert (bench.tiles(), bench.timed) == ([4, 4], 5)


@pytest.mark.parametrize("mode", ["inference", "autocast", "recompute"])
def test_the_callers_modes_do_not_reach_a_search(bench, mode):
    x = torch.ones(3, 24, requires_grad=mode == "recompute")
    call = partial(ops.gated_rms_norm, weight=torch.ones(24), backend="triton")
    if mode == "recompute":
        torch.utils.checkpoint.checkpoint(call, x, use_reentrant=False).sum().backward()
    else:
        with torch.inference_mode() if mode == "inference" else torch.autocast("cpu"):
            call(x)
    (record,) = choices.policy().used.values()
    assert record.rejected == [] and record.choice["backward"]["TILE"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["", "[]", '{"version": 2}', "\udcff", "candidate", "type"])
def test_a_damaged_cache_is_replaced(bench, damage):
    bench.tiles()
    (file,) = choices.cache_folder().iterdir()
    whole = file.read_text()
    edits = {"candidate": whole.replace('"TILE": 8', '"TILE": 7'), "type": whole.replace("[]", "3")}
    file.write_text(edits.get(damage, damage), errors="surrogateescape")
    new_process()
    assert (bench.tiles(), file.read_text()) == ([8, 8], whole)


def test_a_cache_that_cannot_be_written_costs_a_warning(bench, tmp_path, caplog):
    (tmp_path / "ssm_megatron").touch()  # permissions would not stop root
    assert bench.tiles() == [8, 8]
    assert "will tune again" in caplog.text


def _write_and_read(tile):
    record = choices.Record("gpu", "shape", {"part": {"TILE": tile}}, ["a long fault" * 1000])
    for _ in range(100):
        choices.write_cached(record)
        assert choices.read_cached(record.key) is not None


def test_concurrent_writers_leave_a_whole_file(tuned):
    writers = [multiprocessing.get_context("fork").Process(target=_write_and_read, args=[tile]) for tile in TILES]
    for writer in writers:
        writer.start()
    assert [writer.join() or writer.exitcode for writer in writers] == [0, 0, 0]
    assert len(list(choices.cache_folder().iterdir())) == 1


def test_the_environment_turns_tuning_off_or_pins_it(bench, monkeypatch, tmp_path):
    bench.tiles()
    pinned, bench.fastest = choices.cache_folder().rename(tmp_path / "pinned"), 16
    for value, expected in (("off", [4, 4]), (pinned, [8, 8]), (next(pinned.iterdir()), [8, 8])):
        monkeypatch.setenv("SSM_MEGATRON_TUNING", str(value))
        new_process(None)
        assert (bench.tiles(), bench.timed) == (expected, 5)
    with pytest.raises(BackendError, match=r"pinned to .* no choice for gated_rms_norm\(x=float32\[20\]"):
        bench.tiles(width=20)
    (tmp_path / "other.json").write_text(json.dumps({"step": 3}))
    for value in ("of", tmp_path / "other.json"):
        monkeypatch.setenv("SSM_MEGATRON_TUNING", str(value))
        with pytest.raises(SettingsError, match="SSM_MEGATRON_TUNING must be on, off, or the path"):
            new_process(None)


@needs_interpreter
@pytest.mark.parametrize("device", [torch.device(kind) for kind in ("cpu", "meta", "cuda")], ids=str)
def test_only_a_real_gpu_has_a_timer(device, monkeypatch):
    assert tuning.timer_for(device) is None
    monkeypatch.setattr(tuning, "INTERPRETED", False)
    assert (tuning.timer_for(device) is not None) == (device.type == "cuda")


def _shape(trial, problem, **options):
    problem = problem.rounded(torch.bfloat16)
    return trials.Shape.of(trial, {"x": problem.tokens.pop(problem.main)} | problem.tokens | problem.shared, options)


TRIALS = [
    _shape(SsdTrial, ssd_problem(H=1, G=1, states=False), dt_softplus=True),
    _shape(Mamba3Trial, mamba3_problem(H=1, R=1, states=False)),
    _shape(SelectiveTrial, selective_problem(states=False, extras=False), dt_softplus=False),
    _shape(DeltaTrial, delta_problem(H=1, states=False), normalize_qk=True),
    _shape(ModalTrial, modal_problem(states=False)),
    _shape(ConvTrial, conv_problem(states=False), silu=True),
    _shape(ConvTrial, conv_problem(W=12, G=1, states=False), silu=True),
    _shape(ConvTrial, conv_problem(C=8, W=20, G=2, states=False, extras=False), silu=False),
]


@triton_targets
@pytest.mark.parametrize("shape", TRIALS, ids=lambda shape: shape.trial.operator)
def test_every_operator_has_a_trial_that_sound_kernels_pass(target, shape, request):
    if target.device == "cpu":
        request.getfixturevalue("small_trials")
    assert trials.disagreement(shape, torch.device(target.device), states=True, seed=0) is None


def _layer(length):
    """Both on the GPU, with torch's own thread for backward."""
    conv_problem(1, length, C=512, states=False).check(("triton", "cuda"), torch.bfloat16)
    ssd_problem(1, length, H=8, P=64, G=1, N=128, states=False).check(("triton", "cuda"), torch.bfloat16)


@pytest.mark.gpu
def test_a_real_tuning_is_then_read_from_the_cache(tuned, monkeypatch):
    torch.cuda.reset_peak_memory_stats()
    torch.empty(2**27, dtype=torch.uint8, device="cuda")
    peak, random = torch.cuda.max_memory_allocated(), torch.cuda.get_rng_state()
    _layer(200)
    first = list(choices.policy().used.values())
    print(*(f"{record.describe()} {record.rejected}" for record in first), sep="\n")
    assert len(first) == 2 and not [line for record in first for line in record.rejected if "differs" in line]
    assert peak <= torch.cuda.max_memory_allocated() <= peak + 2**21
    assert torch.equal(torch.cuda.get_rng_state(), random)
    monkeypatch.delattr(tuning, "_Search")
    new_process()
    _layer(77)
    assert list(choices.policy().used.values()) == first


@pytest.mark.gpu
def test_a_capture_is_never_timed(tuned, caplog):
    x, weight = torch.randn(64, 512, device="cuda"), torch.ones(512, device="cuda")
    new_process(False)
    expected = ops.gated_rms_norm(x, weight, backend="triton")
    new_process()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.gated_rms_norm(x, weight, backend="triton")
    graph.replay()
    assert torch.equal(y, expected) and "inside a CUDA graph capture" in caplog.text
    assert not choices.cache_folder().exists()


@pytest.mark.slow
@needs_interpreter
def test_designs_mix_freely_in_a_search(tuned, small_trials, gpu_tiles, monkeypatch):
    """The modal convolution has two for each of its parts. Each candidate is faster than the last, so all are taken."""
    times = iter(range(100, 0, -1))
    monkeypatch.setattr(tuning, "timer_for", lambda device: lambda work: next(times))
    modal_problem(1, 9, C=16, G=2, N=2).check(CPU, torch.bfloat16)
    (record,) = choices.policy().used.values()
    assert record.rejected == [] and {part["design"] for part in record.choice.values()} == {"products"}
    assert choices.read_cached(record.key) == record
