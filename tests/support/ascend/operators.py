"""The wheel's schemas, bound to CPU implementations of the behaviour and limits in Ascend's documentation.

Every call passes the real schema, and its results must have the shapes that the wheel's shape function gives.
Limits are from Ascend/op-plugin, docs/zh/custom_APIs/torch_npu.
"""

import collections
import functools
import itertools
import types
from importlib.machinery import ModuleSpec

import torch
import torch.nn.functional as F

from support.ascend import wheel
from support.simulator.device import to_device, to_host

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
calls = collections.Counter()


def rms_norm(self, gamma, epsilon=1e-6):
    assert 2 <= self.dim() <= 8 and self.numel() > 0 and self.dtype in FLOATS
    assert gamma.dtype in (self.dtype, torch.float32) and gamma.shape == self.shape[self.dim() - gamma.dim() :]
    rstd = (self.float().square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (self * rstd * gamma).to(self.dtype), rstd


def swiglu(self, dim=-1):
    assert 1 <= self.dim() <= 8 and self.dtype in FLOATS
    assert self.is_contiguous() and self.numel() > 0 and self.shape[dim] % 2 == 0
    gate, value = self.float().chunk(2, dim)
    return (F.silu(gate) * value).to(self.dtype)


def fusion_attention(query, key, value, head_num, input_layout, **options):
    defaults = {"atten_mask": None, "scale": 1.0, "keep_prob": 1.0, "sparse_mode": 0}
    assert options.keys() <= {*defaults, "pre_tockens", "next_tockens", "actual_seq_qlen", "actual_seq_kvlen"}, (
        "not implemented here"
    )
    mask, scale, keep, mode = ((defaults | options)[name] for name in defaults)
    assert query.dtype == key.dtype == value.dtype and query.dtype in FLOATS and key.shape == value.shape
    assert 1 <= query.shape[-1] == key.shape[-1] <= 768 and 0 < keep <= 1
    assert 1 <= head_num == query.shape[-2] <= 256 and head_num % key.shape[-2] == 0
    assert options.get("next_tockens") == (0 if mode == 4 else None), "a band is implemented only up to the diagonal"
    if mask is not None:  # without one the attention is silently full
        assert mode in (2, 3, 4) and mask.dtype in (torch.bool, torch.uint8)
        assert torch.equal(mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))

    def attend(q, k, v):
        k, v = (t.float().repeat_interleave(head_num // t.shape[-2], -2) for t in (k, v))
        scores = torch.einsum("...ihd,...jhd->...hij", q.float(), k) * scale
        if mask is not None:
            rows, columns = scores.shape[-2:]
            assert rows <= columns
            future = torch.ones(rows, columns, dtype=torch.bool).triu(1 + (columns - rows) * (mode != 2))
            if mode == 4:
                future |= torch.ones_like(future).tril(columns - rows - options["pre_tockens"] - 1)
            scores = scores.masked_fill(future, -torch.inf)
        return torch.einsum("...hij,...jhd->...ihd", F.dropout(scores.softmax(-1), 1 - keep), v).to(q.dtype)

    if input_layout == "BSND":
        assert query.dim() == 4 and len(query) == len(key) and "actual_seq_qlen" not in options
        assert all(1 <= t.shape[1] <= 2**20 for t in (query, key))
        output, statistics = attend(query, key, value), (len(query), head_num, query.shape[1], 8)
    else:
        assert input_layout == "TND" and query.dim() == 3
        ends, key_ends = options["actual_seq_qlen"], options["actual_seq_kvlen"]
        assert 1 <= len(ends) == len(key_ends) <= 1024 and ends[0] > 0
        assert 1 <= len(query) == ends[-1] <= 2**20 and len(key) == key_ends[-1] <= 2**20
        sizes, key_sizes = ([b - a for a, b in itertools.pairwise([0, *e])] for e in (ends, key_ends))
        pieces = zip(query.split(sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
        output, statistics = torch.cat([attend(*piece) for piece in pieces]), (len(query), head_num, 8)
    unused = torch.full(statistics, torch.nan)  # backward ignores their gradients, so nothing may rely on them
    return output, unused, unused.clone(), query.new_empty(0), 0, 0, 0


IMPLEMENTATIONS = {"npu_rms_norm": rms_norm, "npu_swiglu": swiglu, "npu_fusion_attention": fusion_attention}


def _on_host(name, given):
    """It works on the host's view of the memory, so that what happens inside is not seen as the device's work."""
    own = {
        key: to_host(v).detach().requires_grad_(v.requires_grad) if torch.is_tensor(v) else v
        for key, v in given.items()
    }
    results = IMPLEMENTATIONS[name](**own)
    return own, results if isinstance(results, tuple) else (results,)


def _given(operator, arguments, options):
    given = dict(zip((a.name for a in operator._schema.arguments), arguments, strict=False)) | options
    defaults = {a.name: a.default_value for a in operator._schema.arguments if a.has_default_value()}
    return {key: v for key, v in given.items() if torch.is_tensor(v) or key not in defaults or v != defaults[key]}


def _kernel(name, operator, shape_function, *arguments, **options):
    calls[name] += 1
    given = _given(operator, arguments, options)
    (device,) = {v.device for v in given.values() if torch.is_tensor(v)}
    with torch.no_grad():
        results = [to_device(r.clone(), device) if torch.is_tensor(r) else r for r in _on_host(name, given)[1]]
    expected = shape_function(*(torch.empty_like(a, device="meta") if torch.is_tensor(a) else a for a in arguments))
    for found, wanted in zip(results, expected if isinstance(expected, tuple) else (expected,), strict=True):
        assert not torch.is_tensor(wanted) or (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return tuple(results) if len(results) > 1 else results[0]


def _differentiable(name, operator, *arguments, **options):
    given = _given(operator, arguments, options)
    return _Opaque.apply(name, operator, list(given), *given.values())


class _Opaque(torch.autograd.Function):
    """As in op-plugin's derivatives.yaml, it saves its inputs, and only the first result carries a gradient."""

    @staticmethod
    def forward(ctx, name, operator, names, *values):
        given = dict(zip(names, values, strict=True))
        ctx.name, ctx.names, ctx.random = name, names, torch.get_rng_state().numpy().tobytes()
        ctx.options = {key: v for key, v in given.items() if not torch.is_tensor(v)}
        ctx.save_for_backward(*filter(torch.is_tensor, values))
        with torch._C._AutoDispatchBelowAutograd():
            results = operator(**given)
        if isinstance(results, tuple):
            ctx.mark_non_differentiable(*filter(torch.is_tensor, results[1:]))
        return results

    @staticmethod
    def backward(ctx, gradient, *ignored):
        saved = dict(zip((key for key in ctx.names if key not in ctx.options), ctx.saved_tensors, strict=True))
        with (
            torch.enable_grad(),
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.random.fork_rng([]),
        ):
            torch.set_rng_state(torch.frombuffer(bytearray(ctx.random), dtype=torch.uint8))
            own, (output, *_) = _on_host(ctx.name, saved | ctx.options)
        wanted = [key for key, tensor in saved.items() if tensor.requires_grad]
        found = torch.autograd.grad(output, [own[key] for key in wanted], to_host(gradient))
        gradients = {key: to_device(each, gradient.device) for key, each in zip(wanted, found, strict=True)}
        return None, None, None, *map(gradients.get, ctx.names)


@functools.cache
def torch_npu():
    """A module that exports the operators as the real one does."""
    module = types.ModuleType("torch_npu")
    module.__version__, module.__spec__ = wheel.VERSION, ModuleSpec("torch_npu", None)
    module.library = library = torch.library.Library("npu", "DEF")
    for name, shape_function in wheel.shape_functions(IMPLEMENTATIONS).items():
        assert name in wheel.exported("torch_npu/utils/exposed_api.py", "public_npu_functions")
        library.define(wheel.schemas()[name])
        operator = getattr(torch.ops.npu, name)
        for key in ("CPU", "PrivateUse1"):
            library.impl(name, functools.partial(_kernel, name, operator.default, shape_function), key)
            library.impl(name, functools.partial(_differentiable, name, operator.default), f"Autograd{key}")
        library.impl(name, shape_function, "Meta")
        setattr(module, name, operator)
    return module
