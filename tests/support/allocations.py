"""The peak of torch's allocator, from a profile, without what gloo adds to it.

gloo copies whole tensors for its own use, which nccl does not. And its threads free the tensors that they were the last
to hold, which the profiler does not see, so that those would seem to stay for good.
"""

import itertools
from dataclasses import dataclass

import torch
from torch._C._profiler import _EventType, _TensorMetadata
from torch.utils._pytree import tree_leaves


@dataclass
class _Block:
    size: int
    last_use: int
    was_sent: bool = False


def profiling():
    return torch.autograd.profiler.profile(profile_memory=True, record_shapes=True)


def peak_bytes(profiler):
    changes, blocks = [], {}
    events = _flattened(profiler.kineto_results.experimental_event_tree(), False)
    for time, event, in_collective in sorted(events, key=lambda entry: entry[0]):
        fields = event.extra_fields
        if event.tag == _EventType.Allocation:
            if block := blocks.pop(fields.ptr, None):
                changes.append((time if fields.alloc_size < 0 else block.last_use, -block.size))
            if fields.alloc_size > 0 and not in_collective:
                blocks[fields.ptr] = _Block(fields.alloc_size, time)
                changes.append((time, fields.alloc_size))
        elif event.tag == _EventType.TorchOp:
            for tensor in tree_leaves(fields.inputs):
                if isinstance(tensor, _TensorMetadata) and (block := blocks.get(tensor.storage_data_ptr)):
                    block.last_use = max(block.last_use, event.end_time_ns)
                    block.was_sent |= in_collective
    changes += [(block.last_use, -block.size) for block in blocks.values() if block.was_sent]
    return max(itertools.accumulate(size for _, size in sorted(changes, key=lambda change: change[0])))


def _flattened(events, in_collective):
    for event in events:
        inside = in_collective or event.name.startswith("c10d::")
        yield event.start_time_ns, event, inside
        yield from _flattened(event.children, inside)
