"""nccl or hccl for the simulated devices. gloo moves the bytes, once the call has passed the real library's checks."""

import contextlib
import datetime
import functools
import os
import threading
import types
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from support.simulator import COLLECTIVES, device
from support.simulator.order import Meetings

_FLAT = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
_libraries, _job = [], types.SimpleNamespace(meetings=None, groups={}, batched=False)


class _Gloo(dist.ProcessGroupGloo):
    """It takes the place of ProcessGroupNCCL. A group has it for the device alone, so torch refuses host tensors."""

    supports_splitting = False

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.config, self._timeout = types.SimpleNamespace(), None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        if not dist.is_initialized():  # this is the job's first group
            _job.meetings, _job.groups = Meetings(dist.PrefixStore("order", store), rank), {}
        on_host = dist.ProcessGroup(store, rank, size)
        on_host._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        _job.groups[options.group_name] = types.SimpleNamespace(
            on_host=on_host,
            backend=self,
            ranks=list(options.global_ranks_in_group or range(size)),
            name=options.group_name,
        )


def _hccl(given, options):
    options = types.SimpleNamespace(
        _timeout=given.timeout, group_name=given.group_id, global_ranks_in_group=given.global_ranks_in_group
    )
    return _Gloo(given.store, given.group_rank, given.group_size, options)


def _check(name, tensors):
    own = int(os.environ.get("LOCAL_RANK", 0))
    for tensor in tensors:
        if not device.is_on_device(tensor):
            raise RuntimeError(f"{name} on the device got a tensor on the host")
        if tensor.device.index != own:
            raise RuntimeError(f"{name} got a tensor on {tensor.device}, and this rank's device is number {own}")
        if name != "barrier" and not torch._prims_common.is_non_overlapping_and_dense_or_false(tensor):
            raise RuntimeError(f"{name} needs dense tensors, not strides {tensor.stride()} for {tuple(tensor.shape)}")


def _amount(tensor, count=None):
    return f"{tensor.numel() if count is None else count} x {str(tensor.dtype).removeprefix('torch.')}"


def _message(sends, group, peer, tensor):
    ours, theirs = (f"{verb} of {_amount(tensor)} in group {group.name}" for verb in ("send", "receive"))
    return (group.ranks[peer], ours, theirs) if sends else (group.ranks[peer], theirs, ours)


def _parts(name, group, given):
    """What this rank does with each of its partners, and what it expects of that partner."""
    if name in ("send", "recv_"):
        return [_message(name == "send", group, given.get("dst", given.get("src")), given["tensors"][0])]
    title = f"{name.strip('_')} in group {group.name} of ranks {group.ranks}"
    if name in ("alltoall_base_", "alltoall_"):
        sent, received = (_shares(given, side, len(group.ranks)) for side in ("input", "output"))
        text = title + ", sending {} and receiving {}"
        return [(r, text.format(a, b), text.format(b, a)) for r, a, b in zip(group.ranks, sent, received, strict=True)]
    # Only the root of a gather or a scatter has the list of all parts.
    common = {"gather_": given.get("input_tensors"), "scatter_": given.get("output_tensors"), "barrier": []}
    if COLLECTIVES["cuda"] == dist.get_backend():  # nccl takes parts of unequal size, if all ranks list the same
        common |= {"allgather_": given.get("output_tensors"), "reduce_scatter_": given.get("input_tensors")}
    details = [_amount(t) for t in tree_leaves(common.get(name, list(given.values()))) if torch.is_tensor(t)]
    if "root_rank" in given:
        details.append(f"root {given['root_rank']}")
    if "reduce_op" in given:
        details.append(dist.ReduceOp.RedOpType(given["reduce_op"].op()).name)
    text = ", ".join([title, *details])
    return [(rank, text, text) for rank in group.ranks]


def _shares(given, side, size):
    if f"{side}_tensors" in given:
        return [_amount(tensor) for tensor in given[f"{side}_tensors"]]
    tensor = given[side]
    rows = given[f"{side}_split_sizes"] or [len(tensor) // size] * size
    return [_amount(tensor, count * tensor.shape[1:].numel()) for count in rows]


def _meet(group, parts):
    _job.meetings.meet(parts, group.backend.options._timeout.total_seconds())


def _communicate(operator, *arguments):
    name = operator._schema.name.removeprefix("c10d::")
    given = dict(zip((formal.name for formal in operator._schema.arguments), arguments, strict=False))
    tensors = [value for value in tree_leaves(arguments) if torch.is_tensor(value)]
    group = _job.groups.get(dist.ProcessGroup.unbox(given["process_group"]).group_name)
    if group is None:  # one of gloo's own, which copies through the host
        device.note(device.READ, tensors)
    else:
        _check(name, tensors)
        device.note(name, tensors)
        if not _job.batched:
            _meet(group, _parts(name, group, given))
        given["process_group"] = group.on_host.boxed()
        if "tag" in given:  # the real libraries match messages by their order alone
            given["tag"] = 0
        if name == "allgather_" and len({part.shape for part in given["output_tensors"][0]}) > 1:
            return given["output_tensors"], _broadcast_each(group, *given["output_tensors"], *given["input_tensors"])

    originals = {}

    def host_of(tensor):
        host = device.to_host(tensor)
        host = host.as_strided([host.numel()], [1]) if name in _FLAT else host  # gloo is particular about shapes
        originals[id(host)] = (host, tensor)
        return host

    results = operator(*tree_map_only(torch.Tensor, host_of, list(given.values())))
    if name in ("send", "recv_"):
        return _in_background(dist.Work.unbox(results)).boxed()
    dist.Work.unbox(tree_leaves(results)[-1]).wait()  # a stream runs its collectives in turn, and gloo need not
    return tree_map_only(torch.Tensor, lambda host: originals[id(host)][1], results)


def _broadcast_each(group, parts, own):
    """As nccl gathers parts of unequal size, which gloo refuses."""
    parts = [device.to_host(part) for part in parts]
    assert parts[group.on_host.rank()].shape == own.shape
    parts[group.on_host.rank()].copy_(device.to_host(own))
    for root, part in enumerate(parts):
        (work := group.on_host.broadcast(part, root)).wait()
    return work.boxed()


def _in_background(work):
    """A second wait for one of gloo's messages never returns. Transformer Engine's ring makes one."""
    future = torch.futures.Future()

    def finish():
        try:
            work.wait()
            future.set_result([])
        except RuntimeError as error:
            future.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    return torch._C._distributed_c10d._create_work_from_future(future)


@contextlib.contextmanager
def _as_one_batch():
    _job.batched = True
    try:
        yield
    finally:
        _job.batched = False


def _batched(original):
    """The messages of a batch travel together, so their order within it is free."""

    @functools.wraps(original)
    def batch_isend_irecv(messages):
        if (group := _job.groups.get((messages[0].group or dist.group.WORLD).group_name)) is None:
            return original(messages)
        _meet(group, [_message(m.op is dist.isend, group, m.group_peer, m.tensor) for m in messages])
        with _as_one_batch():
            return original(messages)

    return batch_isend_irecv


def install(kind):
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch's kernels are replaced
        for full in torch._C._dispatch_get_all_op_names():
            if full.startswith("c10d::") and full != "c10d::check_for_nan":
                operator = getattr(torch.ops.c10d, full.removeprefix("c10d::")).default
                library.impl(operator, functools.partial(_communicate, operator), device.KEYS[kind])
    dist.batch_isend_irecv = c10d.batch_isend_irecv = _batched(dist.batch_isend_irecv)
    if kind == "cuda":
        dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = _Gloo
        c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, datetime.timedelta(minutes=10)
    else:
        dist.Backend.register_backend(COLLECTIVES[kind], _hccl, extended_api=True, devices=[kind])
