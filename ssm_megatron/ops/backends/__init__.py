"""What several operators' kernels share, and the value that names a backend. No kernel talks to other ranks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch

BackendName = Literal["auto", "reference", "torch", "triton", "npu"]


class BackendError(RuntimeError):
    """The backend that was asked for cannot run this call."""


@dataclass(frozen=True, kw_only=True)
class NpuOptions:
    """The switches of the `npu` backend, which are also the recipe keys under `kernels.npu`."""

    rms_norm: bool = True
    """`npu_rms_norm` for plain and gated norms."""
    swiglu: bool = True
    """`npu_swiglu` for gates."""
    fusion_attention: bool = True
    """`npu_fusion_attention` for attention."""
    triton: bool = False
    """Scans and convolutions by our Triton kernels, through triton-ascend."""
    fft: bool = False
    """Implicit Hyena filters by FFT."""


@dataclass(frozen=True)
class Backend:
    """A backend with its switches. Any `backend` argument takes one, or just a name.

    The name "auto" and switches of None leave the choice to the process's default.
    """

    name: str = "auto"
    npu: NpuOptions | None = None

    def __post_init__(self) -> None:
        if self.name not in get_args(BackendName):
            raise ValueError(f"unknown backend {self.name!r}; choose from {', '.join(get_args(BackendName))}")

    @staticmethod
    def of(backend: "str | Backend") -> "Backend":
        return backend if isinstance(backend, Backend) else Backend(backend)

    def to_text(self) -> str:
        """For a custom op, which takes no objects: the name, then any switches that are on."""
        if self.npu is None:
            return self.name
        return self.name + ":" + ",".join([switch for switch, is_on in vars(self.npu).items() if is_on])

    @staticmethod
    def from_text(text: str) -> "Backend":
        name, has_switches, on = text.partition(":")
        switches = {switch: switch in on.split(",") for switch in vars(NpuOptions())}
        return Backend(name, NpuOptions(**switches) if has_switches else None)


class Request(NamedTuple):
    """What a backend needs to know to accept or decline a call."""

    operator: str
    device_type: str
    dtypes: frozenset[torch.dtype] = frozenset()
    state_size: int = 0
