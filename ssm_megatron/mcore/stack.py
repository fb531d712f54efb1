"""Builds Megatron's stack of layers from a plan. `specs` plans those of our models, and `graft` those of stock ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

from megatron.core.transformer import TransformerConfig

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.options import read_boundaries_once
from ssm_megatron.mcore.recompute import honour_recompute


class StackPlan(NamedTuple):
    submodules: Any  # the stock stack's, and on every version with a `final_norm`
    arguments: dict[str, Any]  # all that the stock constructor takes by name
    check: Callable[[Any], None] = lambda stack: None  # of the finished stack


# Takes the configuration, the spec's submodules, and the arguments that the model gives its stack.
Planner = Callable[[TransformerConfig, Any, dict[str, Any]], StackPlan]


class Factory:
    """Megatron builds only classes. `ModuleSpec(Factory, {"make": function})` builds what the function returns."""

    def __new__(cls, *arguments: Any, make: Callable[..., Any], **options: Any) -> Any:
        return make(*arguments, **options)


class Stack(versions.StockStack):
    """The module of all our specs. Only a planner can see the configuration, which a spec is made without."""

    def __init__(self, config: TransformerConfig, submodules: Any = None, *, planner: Planner, **options: Any) -> None:
        build_stack(versions.StockStack.__init__, self, config, planner(config, submodules, options))


def build_stack(init: Callable[..., None], stack: Any, config: TransformerConfig, plan: StackPlan, *more: Any) -> None:
    """`init` is the stock constructor, and `more` any further arguments that it takes by position."""
    versions.init_stack(init, stack, config, plan.submodules, *more, **plan.arguments)
    honour_recompute(stack)
    read_boundaries_once(stack)
    plan.check(stack)
