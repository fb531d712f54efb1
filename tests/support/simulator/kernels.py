"""Lets Triton's interpreter work on the simulated device's memory, with the checks of a real launch."""

import torch
from torch.utils._pytree import tree_map_only

from support.simulator import device


def install(kind):
    from triton.runtime.interpreter import GridExecutor

    import support.interpreter  # noqa: F401

    launch, runtime = GridExecutor.__call__, getattr(torch, kind)

    def on_device(executor, *arguments, **options):
        def pointer(tensor):
            here = torch.device(kind, runtime.current_device())
            if tensor.device != here:
                raise ValueError(f"{executor.fn.__name__} is launched on {here} with a tensor on {tensor.device}")
            return device.to_host(tensor)

        if runtime.is_available():
            arguments, options = tree_map_only(torch.Tensor, pointer, (arguments, options))
        return launch(executor, *arguments, **options)

    GridExecutor.__call__ = on_device
