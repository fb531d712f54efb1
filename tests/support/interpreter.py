"""Spares Triton's interpreter work that changes no value. Importing this module does it."""

import dataclasses

from triton.runtime import interpreter

_call, _patched = interpreter.InterpretedFunction.__call__, set()


def _call_patching_once(self, *arguments, **options):
    """Triton rebinds its whole language at each call of `tl.sum` and the like."""
    if self.fn.__module__ in _patched:
        return self.rewrite()(*arguments, **options)
    _patched.add(self.fn.__module__)
    return _call(self, *arguments, **options)


interpreter.InterpretedFunction.__call__ = _call_patching_once
# It computes each integer operation twice for a check that only a debug build then makes.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
