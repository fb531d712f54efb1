"""Other projects' kernels at pinned versions, unpacked into the git-ignored `.peers/` and never installed."""

from benchmarks.peers.download import Unavailable
from benchmarks.peers.fla import fla_conv, fla_delta
from benchmarks.peers.mamba import mamba_ssm
from benchmarks.peers.mamba3 import mamba_ssm_3

__all__ = ["Unavailable", "fla_conv", "fla_delta", "mamba_ssm", "mamba_ssm_3"]
