"""Stand-ins for torch's attention kernels, which have no CPU form, and the arithmetic that cuDNN's shares."""

import itertools
import warnings

import torch

from support.simulator.device import to_host
from support.simulator.transformer_engine.calling import kernel, unsupported

_HALVES = (torch.float16, torch.bfloat16)
_libraries = []


class Sequence:
    """One sequence's attention, in float32. q is [queries, heads, size]; k and v may have fewer heads.

    Query i sees the keys up to i + `shift`, or all if that is None. `left` limits how many before that last one.
    """

    def __init__(self, q, k, v, scale, shift, dropout, generator, left=None):
        self.groups, self.scale, self.q = k.shape[1], scale, q.float()
        self.k, self.v = (t.float().repeat_interleave(q.shape[1] // self.groups, 1) for t in (k, v))
        self.scores = torch.einsum("ihd,jhd->hij", self.q, self.k) * scale
        if shift is not None:
            self.scores.masked_fill_(torch.ones(len(q), len(k), dtype=torch.bool).triu(1 + shift), -torch.inf)
        if left is not None:
            self.scores.masked_fill_(torch.ones(len(q), len(k), dtype=torch.bool).tril(shift - left - 1), -torch.inf)
        self.kept = (torch.rand(self.scores.shape, generator=generator) >= dropout) / (1 - dropout)

    def forward(self):
        """The output, and the log sums as [queries, heads]."""
        return torch.einsum("hij,jhd->ihd", self.scores.softmax(-1) * self.kept, self.v), self.scores.logsumexp(-1).T

    def backward(self, output, sums, gradient):
        """Under context parallelism the output and the log sums are those over all ranks' keys."""
        weights, gradient = (self.scores - sums.T[..., None]).exp(), gradient.float()
        direct = torch.einsum("ihd,jhd->hij", gradient, self.v) * self.kept
        ds = self.scale * weights * (direct - (output * gradient).sum(-1).T[..., None])
        dk, dv = (
            torch.einsum("hij,ihd->jhd", left, right).unflatten(1, (self.groups, -1)).sum(2)
            for left, right in ((ds, self.q), (weights * self.kept, gradient))
        )
        return torch.einsum("hij,jhd->ihd", ds, self.k), dk, dv


def draw_seed(dropout):
    return to_host(torch.randint(2**31, [2], device="cuda")) if dropout else torch.zeros(2, dtype=torch.long)


def _sequences(q, k, v, q_ends, k_ends, longest_q, longest_k, dropout, causal, scale, seed, left=None):
    assert q.dim() == 3 and q.dtype == k.dtype == v.dtype and q.shape[-1] % 8 == 0
    assert q_ends.dtype == k_ends.dtype == torch.int32 and all(t.stride(-1) == 1 for t in (q, k, v))
    assert (q_ends[-1], k_ends[-1]) == (len(q), len(k)) and len(q_ends) == len(k_ends) <= 2**16
    assert all(step * t.itemsize % 16 == 0 for t in (q, k, v) for step in (t.storage_offset(), *t.stride()[:2]))
    generator = torch.Generator().manual_seed(int(seed[0]))
    spans = ([slice(*span) for span in itertools.pairwise(ends.tolist())] for ends in (q_ends, k_ends))
    for queries, keys in zip(*spans, strict=True):
        counts = len(q[queries]), len(k[keys])
        assert counts[0] <= longest_q and counts[1] <= longest_k
        shift = counts[1] - counts[0] if causal else None
        tensors = q[queries], k[keys], v[keys]
        yield queries, Sequence(*tensors, scale or q.shape[-1] ** -0.5, shift, dropout, generator, left)


def _forward(q, *rest):
    outputs, sums = zip(*(sequence.forward() for _, sequence in _sequences(q, *rest)), strict=True)
    return torch.cat(outputs).to(q.dtype), torch.cat(sums).T.contiguous()


def _backward(output, sums, gradient, q, *rest):
    parts = (sequence.backward(output[at], sums.T[at], gradient[at]) for at, sequence in _sequences(q, *rest))
    return [torch.cat(part).to(q.dtype) for part in zip(*parts, strict=True)]


def _left(window_size_left=None, window_size_right=None):
    assert window_size_right in (None, 0) and (window_size_left is None or window_size_left >= 0)
    return window_size_left


@kernel
def _flash_attention_forward(q, k, v, q_ends, k_ends, longest_q, longest_k, dropout, causal, debug, scale=None, **band):
    assert q.dtype in _HALVES and q.shape[-1] <= 256
    seed = draw_seed(dropout)
    results = _forward(q, k, v, q_ends, k_ends, longest_q, longest_k, dropout, causal, scale, seed, _left(**band))
    return *results, seed, torch.empty(0), torch.empty(0)


@kernel
def _flash_attention_backward(gradient, q, k, v, output, sums, *rest, scale=None, **band):
    *settings, seed, _ = rest
    return tuple(_backward(output, sums, gradient, q, k, v, *settings, scale, seed, _left(**band)))


@kernel
def _efficient_attention_forward(q, k, v, bias, q_ends, k_ends, longest_q, longest_k, dropout, mask, *_, scale=None):
    unsupported(bias=bias, mask_from_the_first_key=mask == 1)
    assert len(q) == 1 and q.shape[2] == k.shape[2]
    assert q_ends is None or not dropout, "with several sequences, backward draws another mask than forward"
    seed, sizes = draw_seed(dropout), _or_one_sequence(q, k, q_ends, k_ends, longest_q, longest_k)
    output, sums = _forward(q[0], k[0], v[0], *sizes, dropout, mask, scale, seed)
    return output[None], sums, seed, torch.empty(0), *sizes[2:]


@kernel
def _efficient_attention_backward(gradient, q, k, v, bias, output, *rest, scale=None):
    *sizes, sums, dropout, seed, _, mask, _ = rest
    sizes = _or_one_sequence(q, k, *sizes)
    assert sizes[2] <= q.shape[1] and sizes[3] <= k.shape[1]
    gradients = _backward(output[0], sums, gradient[0], q[0], k[0], v[0], *sizes, dropout, mask, scale, seed)
    return *(part[None] for part in gradients), torch.empty(0)


def _or_one_sequence(q, k, q_ends, *others):
    if q_ends is not None:
        return q_ends, *others
    return *(torch.tensor([0, t.shape[1]], dtype=torch.int32) for t in (q, k)), q.shape[1], k.shape[1]


def _scaled_dot_product(query, key, value, mask=None, *arguments, **options):
    """torch's own would ask the real device which kernel to take."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, *arguments, **options)[0]


def _takes_flash(call, debug=False):
    fits = call.query.dtype in _HALVES and call.query.shape[-1] <= 256 and call.attn_mask is None
    return fits and torch.backends.cuda.flash_sdp_enabled()


def _takes_efficient(call, debug=False):
    fits = call.query.dtype in (*_HALVES, torch.float32) and call.query.shape[-1] % 8 == 0 and not call.enable_gqa
    return fits and torch.backends.cuda.mem_efficient_sdp_enabled()


def install(kind):
    if kind != "cuda":
        return
    _libraries.append(aten := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # a CUDA build's kernels are replaced
        for key in ("CUDA", "AutogradCUDA"):
            aten.impl("scaled_dot_product_attention", _scaled_dot_product, key)
        for name, function in globals().items():
            if getattr(function, "is_kernel", False):
                aten.impl(name, function, "CUDA")
    torch.backends.cuda.can_use_flash_attention = _takes_flash
    torch.backends.cuda.can_use_efficient_attention = _takes_efficient
