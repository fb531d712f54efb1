import torch.nn.functional as F
from torch import Tensor


def swiglu(pair: Tensor) -> Tensor:
    gate, value = pair.chunk(2, -1)
    return F.silu(gate) * value
