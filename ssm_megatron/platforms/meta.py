"""The meta device, where `plan` runs a model. Its tensors have no values, and are allocated as a GPU's would be."""

from ssm_megatron.platforms.cpu import Cpu


class Meta(Cpu):
    """It has no runtime, so the CPU's generator stands in for its own."""

    noun = "meta device"
    collectives = "fake"
    is_accelerator = True
    has_values = False
    preferred_backend = triton = "triton"
    attention = "meta"


META = Meta("meta")
