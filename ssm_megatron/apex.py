"""What NVIDIA's apex offers on this machine. Each part is known by its compiled module.

The name `apex` proves nothing: PyPI's is a web toolkit, and a Python-only build fails only once it is called.
"""

import importlib
from dataclasses import dataclass

from ssm_megatron import platforms

# For each part, the modules that it needs and a name in each.
_NEEDS = {
    "adam": {"amp_C": "multi_tensor_adam", "apex.optimizers": "FusedAdam"},
    "norms": {
        "fused_layer_norm_cuda": "rms_forward_affine",
        "apex.normalization.fused_layer_norm": "fused_rms_norm_affine",
    },
    "gradient_accumulation": {"fused_weight_gradient_mlp_cuda": "wgrad_gemm_accum_fp32"},
}


@dataclass(frozen=True, kw_only=True)
class ApexOptions:
    """The recipe keys under `kernels.apex`. None uses a part where it is present."""

    adam: bool | None = None
    """The optimizer. Transformer Engine's Adam comes first unless this is true."""
    norms: bool | None = None
    """The RMS norm before each layer, and the last."""
    gradient_accumulation: bool | None = None
    """Adding the projections' gradients straight into their buffers."""


def problem(part: str) -> str | None:
    """Why this part cannot be used, if it cannot."""
    for module, name in _NEEDS[part].items():
        try:
            getattr(importlib.import_module(module), name)
        except Exception as error:  # a build for another torch can raise anything
            absent = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
            return f"{module} is not installed" if absent else f"{module} fails with {type(error).__name__}: {error}"
    return None if platforms.current().has_cuda_extensions else "there is no GPU"


def uses(part: str, wanted: bool | None) -> bool:
    """Raises if the part is asked for and cannot be used."""
    reason = None if wanted is False else problem(part)
    if wanted and reason:
        raise ValueError(f"apex's {part} was asked for, but {reason}")
    return wanted is not False and not reason
