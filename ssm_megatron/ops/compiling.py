"""Under `torch.compile`, an operator is one custom op that runs the eager operator, and its backward is another.

So the compiler sees no table, kernel or length, and all operators compile alike on every backend. What a backend
saves for backward has shapes that only the call can tell. It stays on a `Tape`, outside the graph, and the graph
carries a one-byte ticket whose life is the tape's. If backward gets a copy of the ticket, as it does when saved
tensors are offloaded, it runs forward again.
"""

import functools
import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ssm_megatron.capture import is_traced
from ssm_megatron.ops.backends import Backend
from ssm_megatron.ops.backends.derivatives import is_transformed, refuse_tangents
from ssm_megatron.ops.tape import Tape, as_in_eager

Operator = TypeVar("Operator", bound=Callable[..., Any])
Hook = Callable[..., Tensor]

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    float | None: "float?",
    str: "str",
    str | Backend: "str",
    str | None: "str?",
    int | None: "SymInt?",
    tuple[float, float] | None: "float[]?",
}

_tapes: WeakKeyDictionary[torch.UntypedStorage, Tape] = WeakKeyDictionary()


def _schema(operator: Callable[..., Any], tensors: Container[str] = ()) -> dict[str, str]:
    """Without the optional objects, which no custom op can take. `tensors` become such before the call."""
    return {
        name: "Tensor?" if name in tensors else _TYPES[each.annotation]
        for name, each in inspect.signature(operator).parameters.items()
        if name in tensors or each.annotation in _TYPES or each.default is not None
    }


def _listed(schema: dict[str, str]) -> str:
    return ", ".join(f"{kind} {name}" for name, kind in schema.items())


def _values(names: Sequence[str], arguments: dict[str, Any]) -> list[Any]:
    backend = arguments["backend"]
    arguments = arguments | {"backend": backend if isinstance(backend, str) else backend.to_text()}
    return [arguments[name] for name in names]


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    """The operator's arguments, from the first values that a custom op gets."""
    arguments = dict(zip(names, values, strict=False))
    return arguments | {"backend": Backend.from_text(arguments["backend"])}


def _diverted(operator: Operator, traced: Callable[[dict[str, Any]], Any], taken: Sequence[str]) -> Operator:
    """`operator`, but the compiler traces `traced`, which gets the arguments by name. Its op has those `taken`."""
    parameters, title = inspect.signature(operator).parameters.values(), operator.__name__
    names = tuple(parameter.name for parameter in parameters)
    positional = tuple(parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY)
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def call(*values: Any, **named: Any) -> Any:
        if is_traced():
            given = dict(zip(positional, values, strict=False)) | named
            if len(given) == len(values) + len(named) and set(defaults | given) == set(names):  # or else a TypeError
                if obstacle := _obstacle(given, taken):
                    torch._dynamo.graph_break(msg=f"{title} cannot be compiled with {obstacle}. Leave out fullgraph")
                    return torch.compiler.disable(operator)(**given)
                return traced(defaults | given)
        return operator(*values, **named)

    call.__code__ = call.__code__.replace(co_name=title)  # the compiler counts graphs for each code object
    return cast(Operator, functools.wraps(operator)(call))


def compilable_step(operator: Operator) -> Operator:
    """For a decode step, which changes `state` and has no gradients. Its y is like its `x`, or else its `v`."""
    schema = _schema(operator) | {"state": "Tensor(a!)"}
    names = tuple(schema)

    @functools.wraps(operator)
    def eager(*values: Any, **named: Any) -> Tensor:
        refuse_tangents([*values, *named.values()])
        with torch.no_grad():
            return operator(*values, **named)

    @torch.library.custom_op(
        f"ssm_megatron::{operator.__name__}", mutates_args=["state"], schema=f"({_listed(schema)}) -> Tensor"
    )
    def step(*values: Any) -> Tensor:
        return eager(**_named(names, values)).contiguous()

    like_y = names.index("x" if "x" in names else "v")
    step.register_fake(lambda *values: values[like_y].new_empty(values[like_y].shape))

    def traced(arguments: dict[str, Any]) -> Tensor:
        with torch.no_grad():
            return step(*_values(names, arguments))

    return _diverted(cast(Operator, eager), traced, names)


def compilable(
    empty_state: Hook | None = None, like_output: Hook = lambda x, **others: x, **to_tensor: Hook
) -> Callable[[Operator], Operator]:
    """For an operator that returns y, or (y, leaving state or None). Each hook gets its arguments by name.

    `empty_state` first gets the number of sequences, and gives a tensor like the leaving state. `like_output` gives one
    like y. `to_tensor` names the arguments that need not be tensors, each with the hook that makes it one.
    """
    return lambda operator: _differentiable(operator, empty_state, like_output, to_tensor | {"cu_seqlens": _boundaries})


def _differentiable(
    operator: Operator, empty_state: Hook | None, like_output: Hook, to_tensor: dict[str, Hook]
) -> Operator:
    schema, title = _schema(operator, to_tensor), operator.__name__
    names, count = tuple(schema), len(schema)

    def run(**arguments: Any) -> list[Tensor]:
        result = operator(**arguments)
        return [result] if empty_state is None else [tensor for tensor in result if tensor is not None]

    def define(name: str, extra: str) -> Callable[[Callable[..., list[Tensor]]], Any]:
        # Inductor's CUDA graphs would own a tape's memory, and would replay one call's `cu_seqlens` and mask.
        tags = [torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe]
        signature = f"({_listed(schema)}, {extra}) -> Tensor[]"
        return torch.library.custom_op(f"ssm_megatron::{name}", mutates_args=(), schema=signature, tags=tags)

    @define(title, "bool taped")
    def forward(*values: Any) -> list[Tensor]:
        arguments, taped = _named(names, values), values[count]
        like_y, taken = like_output(**arguments), _storages(values)
        ticket = like_y.new_empty(1, dtype=torch.uint8)
        with torch.no_grad(), as_in_eager():
            if taped:
                tape = _tapes[ticket.untyped_storage()] = Tape()
                y, *states = tape.record(run, arguments)
                taken |= tape.saving.storages
            else:
                y, *states = run(**arguments)
        return [_own(y, _is_length_first(like_y), taken), *(_own(s, False, taken) for s in states), ticket]

    @forward.register_fake
    def _(*values: Any) -> list[Tensor]:
        arguments = _named(names, values)
        y, cu_seqlens, states = like_output(**arguments), arguments.get("cu_seqlens"), []
        if empty_state is not None and arguments["return_state"]:
            states.append(empty_state(y.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1, **arguments))
        return [_empty(y, _is_length_first(y)), *states, y.new_empty(1, dtype=torch.uint8)]

    @define(f"{title}_backward", "Tensor ticket, Tensor[] d_outputs, str[] wanted")
    def backward(*values: Any) -> list[Tensor]:
        arguments, (ticket, d_outputs, wanted) = _named(names, values), values[count:]
        with as_in_eager():
            tape = _tapes.get(ticket.untyped_storage())
            if tape is None or not tape.fits(arguments):
                (tape := Tape()).record(run, arguments)
            gradients = tape.gradients(arguments, wanted, d_outputs)
        taken = _storages([*values, *d_outputs]) | tape.saving.storages
        return [_own(d, _is_length_first(arguments[name]), taken) for name, d in zip(wanted, gradients, strict=True)]

    @backward.register_fake
    def _(*values: Any) -> list[Tensor]:
        arguments = _named(names, values)
        return [_empty(arguments[name], _is_length_first(arguments[name])) for name in values[-1]]

    def keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.options = [None if isinstance(value, Tensor) else value for value in inputs[:count]]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs[:count]), output[-1])

    def differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
        *tensors, ticket = ctx.saved_tensors
        values = [option if tensor is None else tensor for tensor, option in zip(tensors, ctx.options, strict=True)]
        wanted = [name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed is True]
        gradients = dict(zip(wanted, backward(*values, ticket, d_outputs[:-1], wanted), strict=True))
        return *map(gradients.get, names), None

    forward.register_autograd(differentiate, setup_context=keep)

    def traced(arguments: dict[str, Any]) -> Any:
        for name, hook in to_tensor.items():
            if arguments.get(name) is not None and not isinstance(arguments[name], Tensor):
                arguments = arguments | {name: hook(**arguments)}
        values = _values(names, arguments)
        taped = torch.is_grad_enabled() and any([isinstance(v, Tensor) and v.requires_grad for v in values])  # noqa: C419
        y, *states, _ = forward(*values, taped)
        return y if empty_state is None else (y, states[0] if states else None)

    return _diverted(operator, traced, names)


def state_dtype(*arguments: Any) -> torch.dtype:
    """That of a scan's leaving state."""
    dtypes = [value.dtype for value in arguments if isinstance(value, Tensor)]
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def _obstacle(arguments: dict[str, Any], taken: Sequence[str]) -> str | None:
    """The compiler could drop or reorder an exchange that it cannot see, and differently on each rank."""
    if is_transformed():  # a custom op would drop the tangents
        return "forward-mode derivatives or torch.func's transforms"
    if (cp := arguments.get("cp")) is not None and cp.group.size() > 1:
        return "context parallelism"
    if (group := arguments.get("tp_group")) is not None and group.size() > 1:
        return "a group that spans ranks"
    for name, value in arguments.items():
        if value is not None and name not in (*taken, "cp", "tp_group", "gradient_out"):
            return f"a `{name}` of your own"
    return None


def _boundaries(cu_seqlens: Sequence[int], **others: Any) -> Tensor:
    return torch.tensor(cu_seqlens, device="cpu")


def _is_length_first(tokens: Tensor) -> bool:
    """The graph needs each result's strides in advance. Like the kernels', they keep Megatron's order of [B,L,...]."""
    return tokens.dim() > 2 and bool(0 < tokens.stride(0) < tokens.stride(1))


def _empty(like: Tensor, length_first: bool) -> Tensor:
    if not length_first:
        return like.new_empty(like.shape)
    return like.new_empty_strided(like.shape, like.new_empty(like.transpose(0, 1).shape).transpose(0, 1).stride())


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in values if isinstance(value, Tensor)}


def _own(result: Tensor, length_first: bool, taken: set[torch.UntypedStorage]) -> Tensor:
    """With the promised strides, in memory that the graph may overwrite. The kernels' results mostly are so already."""
    is_dense = (result.transpose(0, 1) if length_first else result).is_contiguous()
    if not is_dense or result.storage_offset() or result.is_conj() or result.untyped_storage() in taken:
        result = _empty(result, length_first).copy_(result)
    taken.add(result.untyped_storage())
    return result
