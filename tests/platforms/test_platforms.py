"""A device is one module, and the rest of the source only asks it questions."""

import importlib.util
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from ssm_megatron import platforms
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.attention.operator import ATTENTION
from ssm_megatron.ops.backends import Request
from ssm_megatron.ops.samples import every_problem


@pytest.mark.parametrize("platform", platforms.ALL, ids=lambda platform: platform.type)
def test_what_a_platform_names_exists(platform):
    assert platforms.of(platform.type) is platform
    assert platform.preferred_backend in dispatch.CONCRETE
    assert {"attend", "step"} <= vars(ATTENTION.load(platform.attention)).keys()
    assert importlib.util.find_spec(f"ssm_megatron_patches.devices.{platform.type}")


def test_a_device_without_a_module_gets_the_torch_backend():
    assert dispatch.resolve("auto", Request("ssd", "mps")).name == "torch"
    with platforms.made_current(torch.device("mps")):  # `torch.mps` has no `device` to call
        pass


def test_every_devices_variables_are_set_but_the_users_stay():
    with mock.patch.dict(os.environ, {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, clear=True):
        platforms.set_environment(timeout=600, deterministic=False, tensor_parallel=False)
        assert os.environ.keys() == {"CUBLAS_WORKSPACE_CONFIG", "HCCL_EXEC_TIMEOUT", "HCCL_CONNECT_TIMEOUT"}
        platforms.set_environment(timeout=600, deterministic=True, tensor_parallel=True)
        assert (os.environ["CUDA_DEVICE_MAX_CONNECTIONS"], os.environ["HCCL_DETERMINISTIC"]) == ("1", "true")
        assert (os.environ["CUBLAS_WORKSPACE_CONFIG"], os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"]) == (":16:8", "0")


def test_the_doctor_has_a_problem_for_every_operator():
    assert {name.partition(",")[0] for name in every_problem(1)} == dispatch.OPERATORS.keys()


def test_only_a_devices_own_code_tests_for_an_accelerator_by_name():
    root, by_name = Path(platforms.__file__).parents[2], r'type [!=]= "(cuda|npu)"|is (not )?platforms\.(CUDA|NPU)'
    sources = [path for folder in ("ssm_megatron", "patches", "launch") for path in (root / folder).rglob("*.py")]
    found = {path.name for path in sources if re.search(by_name, path.read_text())}
    assert found - {"cuda.py", "npu.py"} <= {"capture.py", "tuning.py"}  # CUDA graphs, and timing by CUDA events
