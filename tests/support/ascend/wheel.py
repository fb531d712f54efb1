"""Operator schemas and shape functions from the real torch-npu wheel.

The wheel is downloaded and unzipped into a folder that git ignores. Installing it would break `import torch`.
"""

import ast
import functools
import math

import torch

from support.downloads import unpacked_wheel

VERSION = "2.13.0"
_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_SHAPES = "torch_npu/op_plugin/meta/_meta_registrations.py"


def path(member):
    return unpacked_wheel("torch-npu", VERSION, (".py", ".yaml")) / member


@functools.cache
def schemas():
    """The wheel's own operators, by name."""
    custom = path(_SCHEMAS).read_text().split("\ncustom:\n")[1].split("\nquant:\n")[0]
    found = (line.partition("func: ")[2] for line in custom.splitlines())
    return {schema.partition("(")[0]: schema for schema in found if schema}


def shape_functions(names):
    """The wheel's Meta kernels for these operators. Only their own definitions are run."""
    functions = {}
    namespace = {"torch": torch, "math": math, "_warn_npu_fusion_attention_compile_once": lambda: None}
    for node in ast.parse(path(_SHAPES).read_text()).body:
        calls = [d for d in getattr(node, "decorator_list", ()) if isinstance(d, ast.Call) and len(d.args) == 2]
        if calls and getattr(calls[0].args[1], "value", None) in names:
            name, node.decorator_list = calls[0].args[1].value, []
            exec(compile(ast.Module([node], []), _SHAPES, "exec"), namespace)
            functions[name] = namespace[node.name]
    assert functions.keys() == set(names)
    return functions


def exported(member, variable="__all__"):
    """The list that a module of the wheel assigns to `variable`."""
    assignments = (node for node in ast.parse(path(member).read_text()).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(a.value) for a in assignments if getattr(a.targets[0], "id", None) == variable)


if __name__ == "__main__":
    path("")
