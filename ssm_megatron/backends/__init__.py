"""Names that programs import from here. Backends are chosen in `ssm_megatron.ops.dispatch`."""

from ssm_megatron.ops.backends import BackendError, BackendName

__all__ = ["BackendError", "BackendName"]
