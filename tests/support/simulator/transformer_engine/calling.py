"""How a stand-in for a compiled function is called."""

import collections
import functools

import torch
from torch.utils._pytree import tree_map_only

from support.simulator import device

calls = collections.Counter()
_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def kernel(function):
    """It works on the host's view of the memory, so that it counts as one operator and reads nothing."""

    @functools.wraps(function)
    def launch(*arguments, **options):
        calls[function.__name__] += 1
        here, originals = torch.device("cuda", torch.cuda.current_device()), {}

        def to_host(tensor):
            if tensor.device != here and tensor.numel():
                raise RuntimeError(f"{function.__name__} is launched on {here} with a tensor on {tensor.device}")
            host = device.to_host(tensor)
            originals[id(host)] = tensor
            return host

        with torch.no_grad():
            hosts, named = tree_map_only(torch.Tensor, to_host, (arguments, options))
            device.note(function.__name__, originals.values())
            results = function(*hosts, **named)
            return tree_map_only(
                torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else device.to_device(t, here), results
            )

    launch.is_kernel = True
    return launch


def torch_dtype(dtype):
    return _DTYPES[dtype.name]


def unsupported(**arguments):
    if given := [name for name, value in arguments.items() if value is not None and value is not False]:
        raise NotImplementedError(f"the simulator's stand-in does not take {', '.join(given)}")
