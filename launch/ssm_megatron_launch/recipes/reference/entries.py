"""The keys of a section, whether it is a pydantic model or a dataclass."""

import ast
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from ssm_megatron.settings.keys import fields_of, section_in

REQUIRED = dataclasses.MISSING


class Entry(NamedTuple):
    name: str
    annotation: Any
    constrained: Any  # the annotation with its bounds
    default: Any
    description: str  # the docstring under the field, in Markdown, with links relative to docs/

    @property
    def section(self) -> Any:
        return section_in(self.annotation)

    def json_type(self) -> dict[str, Any]:
        return TypeAdapter(self.constrained).json_schema()


def entries(section: Any) -> Iterator[Entry]:
    descriptions = {name: text for owner in reversed(section.__mro__) for name, text in _docstrings(owner)}
    for name, annotation in fields_of(section).items():
        constrained, description = annotation, descriptions.get(name)
        if issubclass(section, BaseModel):
            field = section.model_fields[name]
            default = REQUIRED if field.is_required() else field.default
            description = field.description or description
            if field.metadata:
                constrained = Annotated[annotation, *field.metadata]
        else:
            default = section.__dataclass_fields__[name].default
        if not description:
            raise LookupError(f"{section.__name__}.{name} needs a docstring under it, for the recipe reference")
        yield Entry(name, annotation, constrained, default, description)


def _docstrings(owner: type) -> Iterator[tuple[str, str]]:
    """pydantic could collect these, but would then parse the source at every start of every rank."""
    if owner is BaseModel or not fields_of(owner):
        return
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, " ".join(text.split())
