"""What torch's CPU allocator holds, which unlike resident memory is exact."""

import itertools

import torch


def held_bytes(call):
    """The bytes above those at the start, after each allocation and release that `call` makes."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return list(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
