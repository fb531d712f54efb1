"""The in-place decode steps against float64 loops."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssm_megatron import ops
from ssm_megatron.dropins.conv import causal_conv1d_update, causal_conv1d_varlen_states
from ssm_megatron.dropins.selective import selective_state_update
from ssm_megatron.ops import conv_update, scan_update
from support.problems import TOLERANCE, assert_agree, boundaries

FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16
mixed_dtypes = pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(FLOAT32, FLOAT32), (BFLOAT16, BFLOAT16), (BFLOAT16, FLOAT32), (FLOAT32, BFLOAT16)]
)
# Padding lies on both sides of the row that uses slot 0, where a clamped index would land.
every_slot_use = pytest.mark.parametrize("slots", [None, [4, 0, 2], [-1, 0, -1], [3, -7, 1], [-1, -1, -1]], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def indices(values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype)


def conv_loop(x, state, weight, bias, positions, slots):
    y, capacity = torch.zeros_like(x), state.shape[2]
    for row, slot in enumerate(slots or range(len(x))):
        for t in range(x.shape[2] if slot >= 0 else 0):
            oldest = 0 if positions is None else (positions[row] + t) % capacity
            inputs = torch.cat([state[slot].roll(-oldest, 1), x[row, :, t, None]], 1)
            y[row, :, t] = F.silu((inputs[:, -weight.shape[1] :] * weight).sum(1) + bias)
            state[slot] = inputs[:, 1:].roll(0 if positions is None else oldest + 1, 1)
    return y


def check_conv(length, width, capacity, positions, slots, dtype=FLOAT32, state_dtype=FLOAT32):
    x, weight, bias = torch.randn(3, 4, length).to(state_dtype).to(dtype), torch.randn(4, width), torch.randn(4)
    buffer = torch.randn(5 if slots else 3, capacity + 2, 8).to(state_dtype)
    expected_buffer = buffer.double()
    state, expected_state = (whole[:, 1:-1, ::2].mT for whole in (buffer, expected_buffer))
    y = causal_conv1d_update(x, state, weight, bias, "silu", indices(positions), indices(slots))
    expected = conv_loop(x.double(), expected_state, weight.double(), bias.double(), positions, slots)
    assert y.dtype == dtype
    assert_agree({"y": y}, {"y": expected}, TOLERANCE[dtype])
    assert torch.equal(buffer.double(), expected_buffer)


@mixed_dtypes
@every_slot_use
@pytest.mark.parametrize("positions", [None, [0, 4, 13]], ids=["shifted", "ring"])
def test_conv_update(dtype, state_dtype, slots, positions):
    check_conv(2, 4, 5, positions, slots, dtype, state_dtype)


@given(length=st.integers(1, 12), width=st.integers(1, 5), spare=st.integers(0, 3), position=st.integers(0, 20))
def test_conv_update_of_any_shape(length, width, spare, position):
    capacity = width - 1 + spare
    check_conv(length, width, capacity, None, [2, -1, 0])
    check_conv(length, width, max(1, capacity), [position, 0, 7], None)


def test_conv_update_of_one_token_without_its_axis():
    state = torch.tensor([[[1.0, 2, 3], [4, 5, 6]]])
    y = causal_conv1d_update(torch.tensor([[7.0, 8]]), state, torch.tensor([[1.0, 10, 100]] * 2))
    assert (y.tolist(), state.tolist()) == ([[732, 865]], [[[2, 3, 7], [5, 6, 8]]])


def test_a_ring_is_written_at_the_position_and_read_before_it():
    ring = torch.tensor([[[1.0, 2, 3, 4]]])
    y = causal_conv1d_update(torch.tensor([[7.0]]), ring, torch.tensor([[1.0, 10, 100]]), cache_seqlens=indices([5]))
    assert (y.tolist(), ring.tolist()) == ([[714]], [[[1, 7, 3, 4]]])


@pytest.mark.parametrize("lengths", [[5, 0, 1, 3, 0], [2], [0, 0]])
def test_varlen_conv_states(lengths):
    x = torch.randn(sum(lengths), 4).bfloat16()
    expected = torch.stack([F.pad(document.T, (3, 0))[:, -3:] for document in x.split(lengths)])
    torch.testing.assert_close(causal_conv1d_varlen_states(x, boundaries(lengths), 3), expected, rtol=0, atol=0)


def scan_loop(state, x, dt, A, B, C, D, z, dt_bias, slots):
    y, heads = torch.zeros_like(x), x.shape[1]
    for row, slot in enumerate(slots or range(len(x))):
        for head in range(heads if slot >= 0 else 0):
            group, step = head * B.shape[1] // heads, F.softplus(dt[row, head] + dt_bias[head])
            state[slot, head] *= (step[:, None] * A[head]).exp()
            state[slot, head] += torch.outer(step * x[row, head], B[row, group])
            y[row, head] = (state[slot, head] @ C[row, group] + D[head] * x[row, head]) * F.silu(z[row, head])
    return y


def step_tensors(H=4, P=3, G=2, N=5, dtype=FLOAT32, tied=False):
    """x, dt, A, B, C, D, z and dt_bias. Mamba-2's callers expand one value for each head."""
    (x, z), (B, C) = torch.randn(2, 3, H, P).to(dtype), torch.randn(2, 3, G, N).to(dtype)
    dt = torch.randn(3, H, 1 if tied else P).to(dtype).expand(3, H, P)
    A = torch.rand(H, *((1, 1) if tied else (P, N))).mul(-0.3).expand(H, P, N)
    D, dt_bias = torch.randn(2, H, 1 if tied else P).expand(2, H, P)
    return x, dt, A, B, C, D, z, dt_bias


@mixed_dtypes
@every_slot_use
@pytest.mark.parametrize("tied", [False, True])
def test_state_update(dtype, state_dtype, slots, tied):
    tensors, buffer = step_tensors(dtype=dtype, tied=tied), torch.randn(5 if slots else 3, 2, 4, 5, 3).to(state_dtype)
    before, expected_buffer = buffer.clone(), buffer.double()
    y = selective_state_update(buffer[:, 1].mT, *tensors, True, indices(slots, torch.int64))
    expected = scan_loop(expected_buffer[:, 1].mT, *(t.double() for t in tensors), slots)
    assert y.dtype == dtype
    assert_agree({"y": y}, {"y": expected}, TOLERANCE[dtype])
    assert_agree({"state": buffer}, {"state": expected_buffer}, TOLERANCE[state_dtype])
    untouched = expected_buffer == before
    assert torch.equal(buffer[untouched], before[untouched])


@given(P=st.integers(1, 6), N=st.integers(1, 6))
def test_state_update_without_heads(P, N):
    x, dt, A, B, C, D, z, dt_bias = tensors = step_tensors(1, P, 1, N)
    state = torch.randn(3, P, N)
    expected_state = state.double()
    y = selective_state_update(state, x[:, 0], dt[:, 0], A[0], B[:, 0], C[:, 0], D[0], z[:, 0], dt_bias[0], True)
    expected = scan_loop(expected_state[:, None], *(t.double() for t in tensors), None)[:, 0]
    assert_agree({"y": y, "state": state}, {"y": expected, "state": expected_state}, 1e-4)


@pytest.mark.parametrize("options", [{}, {"dt_softplus": True, "dt_limit": (0.8, 1.0)}])
def test_scan_update_is_one_token_of_ssd_even_under_autocast(options):
    x, _, _, B, C, *_ = step_tensors()
    state, dt, A, D = torch.randn(3, 4, 3, 5), torch.rand(3, 4), -torch.rand(4), torch.randn(4)
    expected, leaving = ops.ssd(
        x[:, None], dt[:, None], A, B[:, None], C[:, None], D=D, state=state, return_state=True, **options
    )
    with torch.autocast("cpu", BFLOAT16):
        y = scan_update(state, x, dt, A, B, C, D=D, **options)
    assert_agree({"y": y, "state": state}, {"y": expected[:, 0], "state": leaving}, 1e-5)


def test_a_stale_slot_reaches_no_row():
    slots, conv_state, state = indices([-1, 1, -1]), torch.zeros(2, 3, 4), torch.zeros(2, 4, 3, 5)
    conv_state[0] = state[0] = math.nan
    convolved = conv_update(conv_state, torch.randn(3, 1, 4), torch.randn(4, 4), slots=slots)
    scanned = selective_state_update(state, *step_tensors(), True, slots)
    assert all(t.isfinite().all() for t in (convolved, scanned, conv_state[1], state[1]))


def test_nothing_is_read_on_the_host():
    """Meta tensors have no values, so they refuse what a CUDA graph cannot capture."""
    with torch.device("meta"):
        rows, x, state = indices([0, 0, 0]), torch.empty(3, 4, 2), torch.empty(5, 4, 6)
        for positions in (None, rows):
            assert causal_conv1d_update(x, state, torch.empty(4, 4), None, "silu", positions, rows).shape == x.shape
        assert selective_state_update(torch.empty(5, 4, 3, 5), *step_tensors(), True, rows).shape == (3, 4, 3)
        assert causal_conv1d_varlen_states(torch.empty(9, 4), rows, 3).shape == (2, 4, 3)
