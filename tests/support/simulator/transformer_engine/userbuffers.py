"""Stand-ins for the buffers through which Transformer Engine overlaps a product with its exchange.

The exchange and the product run in turn. Like the real ones, a buffer takes only its own size and type.
"""

import torch
import torch.distributed as dist

from support.simulator import device
from support.simulator.transformer_engine.calling import calls, kernel


@kernel
def device_supports_multicast():
    return True


@kernel
def ubuf_built_with_mpi():
    return False


@kernel
def get_stream_priority_range():
    return 0, -1


class CommOverlapHelper:
    is_kernel = True

    def __init__(self, world, domain=None):
        self.group = domain or world


class CommOverlap:
    is_kernel = True

    def __init__(self, shape, dtype, helper, tp_size, *kind, **tuning):
        assert helper.group.size() == tp_size and shape[0] % tp_size == 0
        self.group, self.data = helper.group, torch.empty(shape, dtype=dtype, device="cuda")
        self.own = self.data.chunk(tp_size)[self.group.rank()]

    def is_fp8_ubuf(self):
        return False

    def with_cublasmp(self):
        return False

    def copy_into_buffer(self, tensor, local_chunk):
        assert local_chunk and tensor.dtype == self.data.dtype and tensor.shape[-1] == self.data.shape[-1]
        self.data.fill_(torch.nan)  # whatever still refers to an earlier gather must notice
        self.own.copy_(tensor.view(self.own.shape))

    def get_buffer(self, local_chunk=False, shape=None):
        whole = self.own if local_chunk else self.data
        return whole if shape is None else whole.view(shape)

    def gather(self):
        calls["userbuffers gather"] += 1
        dist.all_gather_into_tensor(self.data, self.own.clone(), self.group)

    def scatter(self, product, output):
        """Both are host views, as a kernel's tensors are."""
        calls["userbuffers scatter"] += 1
        assert output.dtype == self.data.dtype
        device.to_host(self.data).copy_(product.view(self.data.shape))
        dist.reduce_scatter_tensor(
            device.to_device(output, self.data.device).view(self.own.shape), self.data, group=self.group
        )


class CommOverlapP2P(CommOverlap):
    pass
