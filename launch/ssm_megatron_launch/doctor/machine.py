"""What this machine has."""

import importlib.metadata
import itertools
import platform as python_platform

import torch

from ssm_megatron import apex, platforms
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import Request, choices
from ssm_megatron_launch.doctor.results import table
from ssm_megatron_launch.errors import UserError

_PACKAGES = (
    "ssm-megatron",
    "torch",
    "megatron-core",
    "numpy",
    *(name for own in platforms.ALL for name in own.packages),
)
_OPERATORS = (
    "causal_conv",
    "ssd",
    "selective_scan",
    "modal_conv",
    "gated_rms_norm",
    "conv_update",
    "scan_update",
    "modal_update",
)
_ONLY_ASCEND = ("attention", "long_conv", "swiglu")  # no other backend has kernels of its own for these


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def versions() -> str:
    rows = [["python", f"{python_platform.python_version()} on {python_platform.platform()}"]]
    rows += [[package, _version(package)] for package in _PACKAGES]
    rows += [[name, version] for name in ("cuda", "hip") if (version := getattr(torch.version, name))]
    rows += [[f"apex {part}", apex.problem(part) or "usable"] for part in vars(apex.ApexOptions())]
    return table("Versions", rows)


def devices(platform: platforms.Platform) -> str:
    own = [torch.device(platform.type, index) for index in range(platform.device_count())]
    rows = [[str(d), platform.device_name(d), f"{platform.memory(d).total / 2**30:.1f} GiB"] for d in own]
    return table(f"Devices (collectives over {platform.collectives})", rows)


def cached_choices() -> str | None:
    lines = []
    for setting, records in itertools.groupby(choices.every_cached(), lambda record: record.setting):
        lines.append(f"Kernels chosen for {setting}")
        for record in records:
            lines += [f"  {record.describe()}", *(f"    rejected {rejection}" for rejection in record.rejected)]
    return "\n".join(lines) or None


def _request(operator: str, platform: platforms.Platform) -> Request:
    return Request(operator, platform.type, frozenset())


def backend_choices(backend: str, platform: platforms.Platform) -> str:
    rows = [
        ["operator", "backend", "why"],
        *([name, *_choice(backend, _request(name, platform))] for name in _OPERATORS),
        *([name, *_ascend_choice(backend, _request(name, platform))] for name in _ONLY_ASCEND),
    ]
    others = [[name, dispatch.declines(name, _request("ssd", platform)) or "usable"] for name in dispatch.CONCRETE]
    if dispatch.declines("npu", _request("gated_rms_norm", platform)) is None:
        others.append(["npu switches", ", ".join(f"{k}={str(on).lower()}" for k, on in vars(dispatch.NPU).items())])
    return f"{table('Backends', others)}\n\n{table(f'Choices for backend {backend}', rows)}"


def _choice(backend: str, request: Request) -> tuple[str, str]:
    wanted = platforms.of(request.device_type).preferred_backend if backend == "auto" else backend
    reason = dispatch.declines(wanted, request)
    if reason is None:
        return wanted, f"the first choice on {request.device_type}" if backend == "auto" else "it was named"
    return "torch" if backend == "auto" and wanted != "npu" else "none", f"{wanted} declines: {reason}"


def _ascend_choice(backend: str, request: Request) -> tuple[str, str]:
    if backend == "npu" or (backend in ("auto", "triton") and request.device_type == "npu"):
        return _choice("npu" if backend == "npu" else "auto", request)
    return "torch", "only the npu backend has its own"


def require_backend(backend: str, platform: platforms.Platform) -> None:
    request = _request("ssd", platform)
    if backend != "auto" and (reason := dispatch.declines(backend, request)):
        working = " or ".join(name for name in dispatch.CONCRETE if not dispatch.declines(name, request))
        raise UserError(f"the {backend} backend cannot run here: {reason}. On this machine {working} would work")
