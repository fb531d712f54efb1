"""Communication: which rank holds which tokens, and the exchanges that operators need between them."""

from ssm_megatron.parallel.context import ContextParallel

__all__ = ["ContextParallel"]
