"""The simulator refuses what a real device would, or would hang on."""

import functools

import pytest
import torch
import torch.distributed as dist

from ssm_megatron import ops, platforms
from support.ranks import run_ranks
from support.simulator import device as simulated

both_devices = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.each_megatron), "npu"])


def ones(*shape):
    return torch.ones(shape, device=platforms.current().current_device())


def _mix_devices():
    here, host = ones(3, 3), torch.ones(3, 3)
    places = torch.zeros(1, dtype=torch.long)
    for mistake in (
        lambda: here + host,
        lambda: host @ here,
        lambda: torch.cat([here, host]),
        lambda: host.add_(here.sum()),
        lambda: host.sum().add_(here.sum()),
        lambda: here.index_select(0, places),
        lambda: host.index_put_([places.to(here.device)], here[0]),
        lambda: here + here.to(f"{here.device.type}:1"),
    ):
        with pytest.raises(RuntimeError, match=r"two devices|same device"):
            mistake()
    with pytest.raises(RuntimeError, match="generator"):
        here.normal_(generator=torch.Generator())
    with pytest.raises(TypeError):
        here.numpy()
    return (here * torch.tensor(2.0))[places].tolist()


@both_devices
def test_mixed_devices_fail(device):
    assert run_ranks(1, _mix_devices, device=device) == [[[2, 2, 2]]]


def _launch():
    x, weight = torch.randn(2, 5, 8), torch.rand(8)
    found = ops.gated_rms_norm(x.cuda(), weight.cuda(), backend="triton")
    torch.testing.assert_close(found.cpu(), ops.gated_rms_norm(x, weight, backend="reference"))
    with pytest.raises(ValueError, match="launched on cuda:0 with a tensor on cpu"):
        ops.gated_rms_norm(x, weight, backend="triton")


def test_triton_takes_only_the_devices_tensors():
    run_ranks(1, _launch, device="cuda")


def _misuse_collectives():
    own, other = ones(2), ones(2).to(f"{platforms.current().type}:5")
    for mistake, message in (
        (lambda: dist.all_reduce(torch.ones(2)), "No backend type associated with device type cpu"),
        (lambda: dist.send(torch.ones(2), 1 - dist.get_rank()), "No backend type associated with device type cpu"),
        (lambda: dist.all_gather_into_tensor(torch.ones(4), own), "a tensor on the host"),
        (lambda: dist.all_to_all_single(own, torch.ones(2)), "a tensor on the host"),
        (lambda: dist.all_reduce(other), "this rank's device"),
        (lambda: dist.all_reduce(ones(4)[::2]), "needs dense tensors"),
    ):
        with pytest.raises(RuntimeError, match=message):
            mistake()
    dist.all_reduce(own)
    return own


@both_devices
def test_a_collective_takes_only_the_ranks_own_device(device):
    assert [result.tolist() for result in run_ranks(2, _misuse_collectives, device=device)] == [[2, 2]] * 2


def _in_turn(*calls):
    for work in [call() for call in (calls[::-1] if dist.get_rank() % 2 else calls)]:
        work.wait()


def _collectives_swapped():
    _in_turn(lambda: dist.all_reduce(ones(2), async_op=True), lambda: dist.broadcast(ones(2), 0, async_op=True))


def _groups_swapped():
    _in_turn(*(functools.partial(dist.all_reduce, ones(2), group=dist.new_group(), async_op=True) for _ in range(2)))


def _messages_swapped():
    post = dist.irecv if dist.get_rank() else dist.isend
    _in_turn(*(functools.partial(post, ones(size), 1 - dist.get_rank(), tag=size) for size in (2, 3)))


def _shares_differ():
    dist.all_to_all_single(ones(2), ones(3), [1, 1], [1, 2])


def _around_the_ring(post):
    rank, size = dist.get_rank(), dist.get_world_size()
    received = ones(1)
    for work in post([(dist.isend, rank * ones(1), (rank + 1) % size), (dist.irecv, received, (rank - 1) % size)]):
        work.wait()
    return received.item()


def _all_send_first():
    return _around_the_ring(lambda messages: [post(*rest) for post, *rest in messages])


def _all_send_in_a_batch():
    return _around_the_ring(lambda messages: dist.batch_isend_irecv([dist.P2POp(*message) for message in messages]))


@pytest.mark.parametrize(
    ("ranks", "mistake", "device"),
    [
        (2, _collectives_swapped, "cuda"),
        (2, _groups_swapped, "cuda"),
        (2, _groups_swapped, "npu"),
        (2, _messages_swapped, "cuda"),
        (2, _shares_differ, "cuda"),
        (2, _all_send_first, "cuda"),
        (3, _all_send_first, "cuda"),  # no two ranks disagree, but all three wait
    ],
)
def test_different_orders_fail(ranks, mistake, device):
    with pytest.raises(AssertionError, match="OrderError: ranks communicate in different orders"):
        run_ranks(ranks, mistake, device=device)


def test_the_order_within_a_batch_is_free():
    assert run_ranks(3, _all_send_in_a_batch, device="cuda") == [2, 0, 1]


def _count_reads():
    x, runtime = ones(4).requires_grad_(), platforms.current().runtime
    x.register_hook(lambda gradient: print(float(gradient.sum())))  # backward has a thread of its own
    waits = [x.sum().item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], runtime.synchronize, x.sum().backward]
    others = [lambda: x + 1, lambda: x[[0, 1]], lambda: torch.ones(2).to(x.device), lambda: dist.all_reduce(x.detach())]
    counts = []
    for action in [*waits, *others]:
        with simulated.reads() as reads:
            action()
        counts.append(len(reads))
    assert counts == [1] * len(waits) + [0] * len(others)


@both_devices
def test_reads_from_the_device_are_counted(device):
    run_ranks(1, _count_reads, device=device)


def _draw():
    platform, before = platforms.current(), torch.get_rng_state()
    platform.manual_seed(1)
    state, first = platform.get_rng_state(), torch.nn.functional.dropout(ones(64))
    second = torch.nn.functional.dropout(ones(64))
    platform.set_rng_state(state)
    assert torch.equal(torch.nn.functional.dropout(ones(64)), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)


@both_devices
def test_the_device_has_a_generator_of_its_own(device):
    run_ranks(1, _draw, device=device)
