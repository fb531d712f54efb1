"""Gives all ranks one choice of kernels: the first that any of them posts in the job's key-value store.

That takes no collective, so ranks may meet a class of shape at different times, or never, as pipeline stages do.
"""

import torch.distributed as dist


def read(name: str) -> str | None:
    store = _store()
    return store.get(name).decode() if store is not None and store.check([name]) else None


def post(name: str, text: str) -> str:
    """Returns the first text that any rank posted under `name`."""
    store = _store()
    return text if store is None else store.compare_set(name, "", text).decode()


def _store() -> dist.Store | None:
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    return dist.PrefixStore("ssm_megatron/tuning", dist.distributed_c10d._get_default_store())
