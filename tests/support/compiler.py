"""`torch.compile` with a count of what it compiles."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support.targets import FAST

compiled_targets = pytest.mark.parametrize("target", [target for target in FAST if target.id != "npu"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    """For a test module to import."""
    torch.compiler.reset()
    with torch.fx.experimental._config.patch(use_duck_shape=False):  # sizes equal by chance would cost a compilation
        yield
    torch.compiler.reset()


class Whole:
    """A function compiled with `fullgraph`: by Inductor on a GPU, and otherwise by default only traced."""

    def __init__(self, function, device="cpu", backend="aot_eager", dynamic=True):
        self.counter = CompileCounterWithBackend("inductor" if device == "cuda" else backend)
        self.function = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=self.counter)
        self.compiled = []  # whether each call compiled

    def __call__(self, *arguments, **named):
        before = self.counter.frame_count
        result = self.function(*arguments, **named)
        self.compiled.append(self.counter.frame_count > before)
        return result
