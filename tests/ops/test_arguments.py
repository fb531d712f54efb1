"""Bad arguments and unavailable backends get errors that name the cause."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from ssm_megatron import ops
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import Request
from support.problems import conv_problem, delta_problem, norm_problem, ssd_problem

INSIDE = torch.tensor([[True, False] + [True] * 35] * 2)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (ssd_problem, {"dt": torch.ones(2, 37, 3)}, r"ssd: dt must be \[B=2, L=37, H=4\], not \[2, 37, 3\]"),
        (ssd_problem, {"B": torch.ones(2, 37, 3, 8), "C": torch.ones(2, 37, 3, 8)}, "G=3 must divide H=4"),
        (ssd_problem, {"D": torch.ones(32)}, r"D must be \[H=4\] or \[H=4, P=8\]"),
        (ssd_problem, {"state": torch.ones(1, 4, 8, 8)}, r"state must be \[S=2,"),
        (ssd_problem, {"A": torch.ones(4, dtype=torch.long)}, "A must be a floating-point tensor"),
        (ssd_problem, {"A": None}, "A must be a floating-point tensor, not NoneType"),
        (ssd_problem, {"A": torch.ones(4, device="meta")}, "A is on meta"),
        (ssd_problem, {"chunk_size": 0}, "chunk_size must be a positive integer"),
        (ssd_problem, {"dt_limit": (1, 0)}, "dt_limit must be"),
        (ssd_problem, {"cu_seqlens": [0, 37]}, "needs a batch of 1"),
        (ssd_problem, {"mask": INSIDE}, "padding inside sequence 0"),
        (ssd_problem, {"mask": INSIDE.float()}, "mask must be bool"),
        (ssd_problem, {"backend": "cuda"}, "unknown backend 'cuda'; choose from"),
        (delta_problem, {"k": torch.ones(2, 37, 1, 8)}, r"delta_rule: k must be \[B=2, L=37, G=1, K=6\]"),
        (delta_problem, {"q": torch.ones(2, 37, 4, 6), "k": torch.ones(2, 37, 4, 6)}, "G=4 must divide H=2"),
        (delta_problem, {"log_decay": torch.ones(2, 37, 2, 8)}, r"log_decay must be .* or \[B=2, L=37, H=2, K=6\]"),
        (delta_problem, {"state": torch.ones(2, 2, 8, 6)}, r"state must be \[S=2, H=2, K=6, V=8\]"),
        (delta_problem, {"scale": float("nan")}, "scale must be a finite number"),
        (delta_problem, {"chunk_size": 0}, "chunk_size must be a positive integer"),
        (conv_problem, {"activation": "relu"}, "activation must be"),
        (conv_problem, {"weight": torch.ones(4, 4)}, "G=4 must divide C=6"),
        (conv_problem, {"weight": torch.ones(6, 0)}, "weight has W=0"),
        (conv_problem, {"state": torch.ones(2, 6, 3)}, r"state must be \[S=2, W-1=3, C=6\]"),
        (lambda: conv_problem(1), {"cu_seqlens": [0, 30]}, "from 0 to all 37 tokens"),
        (lambda: conv_problem(1), {"cu_seqlens": [0, 9, 5, 37]}, "5 follows 9"),
        (lambda: conv_problem(1), {"cu_seqlens": torch.tensor([0.0, 37])}, "must hold integers"),
        (norm_problem, {"group_size": 5}, "group_size=5 must divide the 24 channels"),
        (norm_problem, {"z": torch.ones(2, 9, 1)}, "z must be"),
    ],
)
def test_bad_argument_is_named(make, change, message):
    problem = make()
    with pytest.raises(ValueError, match=message):
        problem.operator(**(problem.tokens | problem.shared | problem.options | change))


def test_named_backend_runs_or_says_why_not():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with pytest.raises(ops.BackendError, match="no float64"):
        ssd_problem().solve("triton", device)
    with pytest.raises(ops.BackendError, match="largest state size is 256, not 300"):
        ssd_problem(N=300).rounded(torch.float32).solve("triton", device)


def test_auto_goes_by_device_and_logs_once(caplog):
    dispatch._log_choice.cache_clear()
    with caplog.at_level(logging.INFO, "ssm_megatron"):
        for _ in range(2):
            assert dispatch.resolve("auto", Request("ssd", "cpu", frozenset([torch.float32]))).name == "torch"
            assert dispatch.resolve("auto", Request("ssd", "cuda", frozenset([torch.bfloat16]))).name == "triton"
            assert dispatch.resolve("auto", Request("ssd", "cuda", frozenset([torch.float64]))).name == "torch"
    assert len(caplog.messages) == 3
    assert "triton declined: it has no float64" in caplog.messages[2]


def test_operators_need_neither_megatron_nor_triton():
    program = """
import sys
sys.modules.update(dict.fromkeys(["megatron", "pydantic", "triton"]))
import torch
from ssm_megatron import ops
assert ops.causal_conv(torch.ones(1, 2, 1), torch.ones(1, 2))[0].flatten().tolist() == [1, 2]
ops.causal_conv(torch.ones(1, 2, 1), torch.ones(1, 2), backend="triton")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ)
    assert "BackendError: the triton backend cannot run causal_conv: importing it failed" in result.stderr
