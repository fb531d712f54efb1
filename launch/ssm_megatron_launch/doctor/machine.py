"""What this machine has."""

import importlib.metadata
import itertools
import platform as python_platform
from dataclasses import replace

import torch

from ssm_megatron import apex, platforms
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import Backend, Request, choices
from ssm_megatron.ops.samples import every_problem
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.monitoring.units import format_table

_PACKAGES = ("ssm-megatron", "torch", "megatron-core", "numpy")


def package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def versions() -> str:
    rows = [["python", f"{python_platform.python_version()} on {python_platform.platform()}"]]
    packages = [*_PACKAGES, *(name for own in platforms.ALL for name in own.packages)]
    rows += [[package, package_version(package)] for package in packages]
    rows += [[name, version] for name in ("cuda", "hip") if (version := getattr(torch.version, name))]
    rows += [[f"apex {part}", apex.problem(part) or "usable"] for part in vars(apex.ApexOptions())]
    return format_table("Versions", rows)


def devices(platform: platforms.Platform) -> str:
    own = [torch.device(platform.type, index) for index in range(platform.device_count())]
    rows = [[str(d), platform.device_name(d), f"{platform.memory(d).total / 2**30:.1f} GiB"] for d in own]
    return format_table(f"Devices (collectives over {platform.collectives})", rows)


def cached_choices() -> str | None:
    lines = []
    for setting, records in itertools.groupby(choices.every_cached(), lambda record: record.setting):
        lines.append(f"Kernels chosen for {setting}")
        for record in records:
            lines += [f"  {record.describe()}", *(f"    rejected {rejection}" for rejection in record.rejected)]
    return "\n".join(lines) or None


def backend_choices(backend: Backend, platform: platforms.Platform) -> str:
    requests = (Request(name, platform.type) for name in sorted({name.partition(",")[0] for name in every_problem(1)}))
    rows = [["operator", "backend", "why"], *([own.operator, *_choice(backend, own)] for own in requests)]
    others = [[name, reason or "usable"] for name, reason in _obstacles(backend, platform).items()]
    if dispatch.declines("npu", Request("gated_rms_norm", platform.type)) is None:
        switches = vars(backend.npu or dispatch.default().npu)
        others.append(["npu switches", ", ".join(f"{name}={str(on).lower()}" for name, on in switches.items())])
    return format_table("Backends", others) + "\n\n" + format_table(f"Choices for backend {backend.name}", rows)


def _choice(backend: Backend, request: Request) -> tuple[str, str]:
    is_named = backend.name != "auto"
    wanted = backend.name if is_named else platforms.of(request.device_type).preferred_backend
    first, *others = dispatch.candidates(backend, request)
    if reason := dispatch.declines(replace(backend, name=first), request):
        return next(iter(others), "none"), f"{first} declines: {reason}"
    if first != wanted:
        return first, f"it has no {wanted} kernels"
    return first, "it was named" if is_named else f"the first choice on {request.device_type}"


def _obstacles(backend: Backend, platform: platforms.Platform) -> dict[str, str | None]:
    """Why each backend cannot run a scan here, if it cannot."""
    request = Request("ssd", platform.type)
    return {name: dispatch.declines(replace(backend, name=name), request) for name in dispatch.CONCRETE}


def require_backend(backend: Backend, platform: platforms.Platform) -> None:
    obstacles = _obstacles(backend, platform)
    if reason := obstacles.get(backend.name):
        working = " or ".join(name for name, obstacle in obstacles.items() if not obstacle)
        raise UserError(f"the {backend.name} backend cannot run here: {reason}. On this machine {working} would work")
