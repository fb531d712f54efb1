from dataclasses import dataclass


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
