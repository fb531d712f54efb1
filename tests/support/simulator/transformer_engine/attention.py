"""Stand-ins for cuDNN's attention, and for the functions with which Transformer Engine's ring joins its steps."""

import itertools
import sys
import types

import torch

from support.simulator.attention import Sequence, draw_seed
from support.simulator.transformer_engine.calling import kernel, unsupported

# The arguments of the two versions, which their number tells apart.
_SHARED = "bias_type mask softmax window"
_TENSORS = "q k v dtype q_padded kv_padded pages _ _ _ bias offset _ _ max_logit"
_FORWARD = (
    f"longest_q longest_kv training scale dropout _ layout {_SHARED} q_ends kv_ends {_TENSORS}",
    f"longest_q longest_kv training scale dropout _ layout _ _ {_SHARED} _ q_ends kv_ends {_TENSORS} _",
)
_START, _KEPT = "longest_q longest_kv scale dropout _ layout", "kept q_padded kv_padded _ _ _"
_BACKWARD = (
    f"{_START} {_SHARED} _ q_ends kv_ends q k v o do _ _ {_KEPT}",
    f"{_START} _ _ _ _ _ {_SHARED} _ _ q_ends kv_ends q k v o do _ {_KEPT} _",
)


@kernel
def get_cudnn_version():
    return 92000


@kernel
def get_fused_attn_backend(*arguments):
    """cuDNN takes 16-bit heads whose size is a multiple of 8. This stand-in also takes no bias and no window."""
    backends = sys.modules["transformer_engine_torch"].NVTE_Fused_Attn_Backend
    if len(arguments) == 1:
        (given,) = arguments
        dtype, bias, size, window = given.qkv_dtype, given.bias_type, given.head_dim_qk, given.window_size_left
    else:
        dtype, bias, size, window = (arguments[place] for place in (1, 4, 12, 14))
    fits = dtype.name in ("kFloat16", "kBFloat16") and bias.name == "NVTE_NO_BIAS" and size % 8 == 0 and window == -1
    backend = backends.NVTE_F16_arbitrary_seqlen if fits else backends.NVTE_No_Backend
    return (backend, "") if len(arguments) == 1 else backend


def _named(signatures, arguments):
    (names,) = (names for names in map(str.split, signatures) if len(names) == len(arguments))
    call = types.SimpleNamespace(**dict(zip(names, arguments, strict=True)))
    assert (
        call.bias_type.name == "NVTE_NO_BIAS" and call.softmax.name == "NVTE_VANILLA_SOFTMAX" and call.window[0] == -1
    )
    assert call.q.dtype == call.k.dtype == call.v.dtype and call.q_ends.dtype == call.kv_ends.dtype == torch.int32
    call.format = "".join(filter(str.isalpha, call.layout.name.split("_")[1])).lower()
    return call


def _sequences(call, side):
    """For each sequence, the index of its tokens in a tensor of this side. What it selects is [tokens, heads, ...]."""
    ends, padded = getattr(call, f"{side}_ends"), getattr(call, f"{side}_padded")
    lengths = ends.diff().tolist()
    assert max(lengths) <= getattr(call, f"longest_{side}")
    if call.format == "thd":
        starts = (ends if padded is None else padded).tolist()
        return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    tokens = [slice(length if "PADDING" in call.mask.name else None) for length in lengths]
    return [(row, span) if call.format == "bshd" else (span, row) for row, span in enumerate(tokens)]


def _pieces(call, seed):
    generator, dropout = torch.Generator().manual_seed(int(seed[0])), call.dropout * getattr(call, "training", True)
    for queries, keys in zip(_sequences(call, "q"), _sequences(call, "kv"), strict=True):
        q, k, v = call.q[queries], call.k[keys], call.v[keys]
        shift = (len(k) - len(q)) * ("BOTTOM_RIGHT" in call.mask.name) if "CAUSAL" in call.mask.name else None
        yield queries, keys, Sequence(q, k, v, call.scale, shift, dropout, generator)


def _like_queries(sums, call):
    """The log sums are stored as [tokens, heads, 1] when packed, and else as [rows, heads, tokens, 1]."""
    return sums[..., 0].permute({"thd": (0, 1), "bshd": (0, 2, 1), "sbhd": (2, 0, 1)}[call.format])


@kernel
def fused_attn_fwd(*arguments):
    call = _named(_FORWARD, arguments)
    unsupported(pages=call.pages, max_logit=call.max_logit)
    seed, sizes = draw_seed(call.dropout * call.training), dict(zip(call.format, call.q.shape, strict=True))
    sums = torch.zeros([*(sizes[axis] for axis in ("th" if call.format == "thd" else "bhs")), 1])
    output = torch.zeros(*call.q.shape[:-1], call.v.shape[-1])
    for queries, _, sequence in _pieces(call, seed):
        output[queries], _like_queries(sums, call)[queries] = sequence.forward()
    return [output.to(call.q.dtype), sums, seed]


@kernel
def fused_attn_bwd(*arguments):
    call = _named(_BACKWARD, arguments)
    sums, seed = _like_queries(call.kept[0], call), call.kept[1]
    dq, dk, dv = (torch.zeros(t.shape) for t in (call.q, call.k, call.v))
    for queries, keys, sequence in _pieces(call, seed):
        dq[queries], dk[keys], dv[keys] = sequence.backward(call.o[queries], sums[queries], call.do[queries])
    return [*(t.to(call.q.dtype) for t in (dq, dk, dv)), None, None]


def _half(ends, which):
    """The places of the first or second half of each packed sequence."""
    spans = itertools.pairwise(ends.tolist())
    return torch.cat([torch.arange(start, end).view(2, (end - start) // 2)[which] for start, end in spans])


@kernel
def thd_read_half_tensor(tensor, ends, which):
    return tensor.index_select(tensor.dim() - 3, _half(ends, which))


@kernel
def thd_read_second_half_lse(sums, ends, packed, length):
    assert packed
    half = sums[:, _half(ends, 1)]
    return torch.nn.functional.pad(half, (0, length - half.shape[1]))


@kernel
def thd_second_half_lse_correction(sums, step_sums, ends, packed):
    assert packed
    places = _half(ends, 1)
    sums[:, places] = torch.logaddexp(sums[:, places], step_sums[:, : len(places)])


@kernel
def thd_out_correction(output, step_output, *rest):
    """The newer version also passes the sums so far, by which the output so far was divided."""
    *earlier, sums, step_sums, ends, second_half, packed = rest
    assert packed
    places = _half(ends, 1) if second_half else torch.arange(int(ends[-1]))

    def share(part):
        return (part - sums[:, places]).exp().T[..., None]

    before = output[places] * (share(earlier[0][:, places]) if earlier else 1)
    output[places] = (before + step_output[: len(places)] * share(step_sums[:, : len(places)])).to(output.dtype)


@kernel
def thd_grad_correction(gradient, step_gradient, ends, *actions):
    """The step's gradient has both halves only if both are used."""
    whole = all(action in ("add", "copy") for action in actions)
    gradient, step_gradient = (t.movedim(t.dim() - 3, 0) for t in (gradient, step_gradient))
    for which, action in enumerate(actions):
        places = _half(ends, which)
        part = step_gradient[places] if whole else step_gradient[: len(places)]
        gradient[places] = {"add": gradient[places] + part, "copy": part, "zero": 0, "none": gradient[places]}[action]
