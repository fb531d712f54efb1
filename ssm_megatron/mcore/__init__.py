"""Our mixers inside megatron-core: layer specs, model building and sharded checkpoints."""

from ssm_megatron.pairing import importing_megatron

with importing_megatron():
    from ssm_megatron.mcore.experts import update_router_biases
    from ssm_megatron.mcore.graft.stack import grafted_spec
    from ssm_megatron.mcore.model import build_model
    from ssm_megatron.mcore.specs import stack_spec

mamba_stack_spec = grafted_spec()  # for `--spec ssm_megatron.mcore mamba_stack_spec`

__all__ = ["build_model", "grafted_spec", "mamba_stack_spec", "stack_spec", "update_router_biases"]
