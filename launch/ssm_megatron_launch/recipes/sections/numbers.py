"""The kinds of number that several sections use."""

from typing import Annotated, Literal

import torch
from pydantic import (
    Field,
)

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Fraction = Annotated[float, Field(ge=0, lt=1)]
Finite = Field(allow_inf_nan=False)
