"""NVIDIA GPUs, and AMD's under ROCm, which torch also calls "cuda"."""

from typing import ClassVar

import torch

from ssm_megatron.platforms.base import Platform


class Cuda(Platform):
    noun = "GPU"
    collectives = "nccl"
    visible_devices = "CUDA_VISIBLE_DEVICES"
    packages = ("triton", "transformer-engine", "mamba-ssm", "causal-conv1d")
    peaks: ClassVar = {  # as the makers state them
        "A100": 312e12,
        "H100 PCIe": 756e12,
        "H100 NVL": 835e12,
        "H100": 989e12,
        "H200 NVL": 835e12,
        "H200": 989e12,
        "GH200": 989e12,
        "B200": 2250e12,
        "GB200": 2500e12,
        "L40S": 362e12,
        "MI300X": 1307e12,
    }

    preferred_backend = triton = "triton"
    attention = "varlen"
    launches_on_current_device = tunes_kernels = has_cuda_extensions = True
    speed_switches = ("overlap_tensor", "fused_loss", "fused_activation", "grouped_gemm")

    def environment(self, timeout: float, deterministic: bool, tensor_parallel: bool) -> dict[str, str]:
        variables = {}
        if tensor_parallel:
            variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's overlap relies on launch order
        if deterministic:
            variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            variables["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"  # Transformer Engine's attention insists
        return variables

    def compiler_problem(self) -> str | None:
        return "this GPU is too old for torch.compile" if torch.cuda.get_device_capability() < (7, 0) else None


CUDA = Cuda("cuda")
