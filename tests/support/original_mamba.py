"""The source of mamba-ssm, made to run on the CPU by putting its own `_ref` functions in place of its kernels."""

import functools
import os
import sys
import types

import pytest
import torch

from benchmarks.peers import download, importing
from ssm_megatron.dropins import MODULES
from support.dropin_loops import conv_loop

# The top package imports Mamba-3, and `layernorm` is a name from before 2.0.
SERVED = [name for name in MODULES if name.startswith("mamba_ssm.") and not name.endswith(".layernorm")]


def folder():
    try:
        return download.folder(download.MAMBA_SSM)
    except download.Unavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@functools.cache
def modules():
    """By their full names. `layer_norm` keeps its kernels, for Triton's interpreter."""
    others = {"selective_scan_cuda": types.ModuleType("selective_scan_cuda"), "causal_conv1d": None}
    found = importing.privately(folder() / "mamba_ssm", SERVED, others)
    allow_cpu_tensors([module for name, module in found.items() if ".triton.layer" in name])
    return found


def allow_cpu_tensors(kernel_modules):
    from benchmarks.peers import interpreter

    interpreter.stand_in_for_cuda(kernel_modules)
    for kernel in interpreter.autotuned(kernel_modules):
        kernel.configs = kernel.configs[:1]


def use_references(monkeypatch):
    short = types.SimpleNamespace(**{name.rpartition(".")[2]: module for name, module in modules().items()})
    scans, ssd, gated = short.selective_scan_interface, short.ssd_combined, short.layernorm_gated

    def chunk_scan(*arguments, chunk_size, seq_idx, cu_seqlens, return_final_states, return_varlen_states, **options):
        return ssd.ssd_selective_scan(*arguments, **options)

    def add_and_norm(*arguments, residual_in_fp32, is_rms_norm, **options):
        return (short.layer_norm.rms_norm_ref if is_rms_norm else short.layer_norm.layer_norm_ref)(
            *arguments, **options
        )

    def convolve(x, weight, bias, activation):
        return conv_loop(x, weight, bias, activation=activation)

    step = short.selective_state_update.selective_state_update_ref
    for module, replaced in {
        scans: {"selective_scan_fn": scans.selective_scan_ref, "causal_conv1d_fn": convolve},
        ssd: {"causal_conv1d_fn": convolve, "rmsnorm_fn": gated.rms_norm_ref},
        gated: {"rmsnorm_fn": gated.rms_norm_ref},
        short.mamba_simple: {"selective_scan_fn": scans.selective_scan_ref, "selective_state_update": step},
        short.mamba2: {"mamba_chunk_scan_combined": chunk_scan, "selective_state_update": step},
        short.block: {"layer_norm_fn": add_and_norm},
        short.mixer_seq_simple: {"layer_norm_fn": add_and_norm},
        torch.cuda: {"Event": dict},  # `decode` makes two, and uses them only for timing
    }.items():
        for name, value in replaced.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setitem(sys.modules, scans.__name__, scans)  # `ssd_selective_scan` imports it when called
    return short
