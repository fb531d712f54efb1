import argparse
import gc
import importlib.util
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

NEED_MEGATRON = ("convert", "docs", "launch", "mcore", "patches", "platforms")

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("SSM_MEGATRON_TUNING", "off")  # or each shape would pay for it on a GPU
torch.set_num_threads(1)
gc.set_threshold(50_000)  # with torch imported, the default of 700 costs a tenth of the time
torch.backends.cuda.matmul.fp32_precision = "ieee"

pytest.register_assert_rewrite("support")
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--no-thorough", action="store_true", help="leave out the tests and cases marked thorough")
    # No other hook comes before the conftest files further down, which import the kernels.
    importlib.import_module("support.gpus").choose_devices(pluginmanager)
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are imported
    importlib.import_module("support.interpreter")
    importlib.import_module("support.usable")


def pytest_ignore_collect(collection_path, config):
    # The operators' GPU tests also run where only torch and Triton are installed.
    if config.option.markexpr == "gpu" and collection_path.name in NEED_MEGATRON:
        return importlib.util.find_spec("megatron") is None or None
    return None


def pytest_collection_modifyitems(config, items):
    """Plain `pytest` leaves out the slow tests. Whoever names tests, by a path, -k or -m, gets all of them."""
    is_plain = config.args_source is config.ArgsSource.TESTPATHS and not (
        config.option.keyword or config.option.markexpr
    )
    is_quick = is_plain and not config.option.all

    def is_left_out(item):
        return (is_quick and item.get_closest_marker("slow")) or (config.option.no_thorough and _is_thorough(item))

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def _is_thorough(item):
    is_repeat = item.config.option.markexpr == "each_megatron"
    if is_repeat and any(mark.kwargs.get("thorough") for mark in item.iter_markers("each_megatron")):
        return True
    marks = item.iter_markers("thorough")
    return any(not mark.args or any(fnmatchcase(item.callspec.id, ids) for ids in mark.args) for mark in marks)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    torch.default_generator.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """What a test or a fixture draws depends neither on chance nor on what its worker ran before."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def short_documents(tmp_path_factory):
    """Real text, a line of Python to a document."""
    path = tmp_path_factory.mktemp("corpus") / "lines.jsonl"
    lines = Path(argparse.__file__).read_text().splitlines()
    path.write_text("".join(json.dumps({"text": line.strip()}) + os.linesep for line in lines))
    return path


@pytest.fixture(autouse=True)
def npu_operators(request, monkeypatch):
    if request.node.get_closest_marker("ascend"):
        monkeypatch.setitem(sys.modules, "torch_npu", importlib.import_module("support.ascend.operators").torch_npu())
        monkeypatch.setenv("TESTS_BIND_NPU_OPERATORS", "1")  # for the ranks that the test starts


@pytest.fixture
def gpu_tiles(monkeypatch):
    """The interpreter otherwise takes tiles of its own for some kernels."""
    monkeypatch.setattr("ssm_megatron.ops.backends.triton.tiles.INTERPRETED", False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
