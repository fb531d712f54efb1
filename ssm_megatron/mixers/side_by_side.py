"""Falcon-H1's block, in which Mamba-2 and attention read one normed input. `ssm_megatron.mcore` builds it."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ssm_megatron.mixers import attention, mamba2
from ssm_megatron.mixers.attention.settings import AttentionConfig
from ssm_megatron.mixers.kind import LayerKind
from ssm_megatron.mixers.mamba2.settings import Mamba2Config
from ssm_megatron.mixers.settings import Checked, MultiplyAdds, PositiveFloat, parallel_obstacle


@dataclass(frozen=True, kw_only=True)
class SideBySideConfig(Checked):
    """The settings of a side-by-side layer, which are also the recipe keys under `model.side_by_side`."""

    mamba2: Mamba2Config = Mamba2Config()  # noqa: RUF009
    """The Mamba-2 branch. It takes nothing from `model.mamba2`."""
    attention: AttentionConfig = AttentionConfig()  # noqa: RUF009
    """The attention branch. It takes nothing from `model.attention`."""
    mamba2_in_multiplier: PositiveFloat = 1.0
    """Scales the Mamba-2 branch's input, after the norm."""
    mamba2_out_multiplier: PositiveFloat = 1.0
    """Scales its output, with the bias."""
    attention_in_multiplier: PositiveFloat = 1.0
    """Scales the attention branch's input, after the norm."""
    attention_out_multiplier: PositiveFloat = 1.0
    """Scales its output, with the bias."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention.norm_position != "before":
            raise ValueError("the branches share one norm of their input, so attention.norm_position must be before")

    @property
    def branches(self) -> dict[str, Any]:
        return {"mamba2": self.mamba2, "attention": self.attention}

    def for_layer(self, index: int) -> "SideBySideConfig":
        return replace(self, attention=self.attention.for_layer(index))

    def check(self, hidden_size: int) -> None:
        for name, branch in self.branches.items():
            try:
                branch.check(hidden_size)
            except ValueError as error:
                raise ValueError(f"in its {name} branch, {error}") from None

    def tensor_parallel_obstacle(self, hidden_size: int, ranks: int) -> str | None:
        return parallel_obstacle(list(self.branches.values()), hidden_size, "tensor", ranks)

    def multiply_adds(self, hidden_size: int, length: int) -> MultiplyAdds:
        counts = (branch.multiply_adds(hidden_size, length) for branch in self.branches.values())
        return MultiplyAdds(*map(sum, zip(*counts, strict=True)))

    def main_operator(self) -> tuple[str, int]:
        return self.mamba2.main_operator()

    def resolved(self, hidden_size: int) -> dict[str, Any]:
        return asdict(self) | {name: branch.resolved(hidden_size) for name, branch in self.branches.items()}


def _of_branches(keys: str) -> tuple[str, ...]:
    return tuple(f"{kind.name}.{key}" for kind in (mamba2.KIND, attention.KIND) for key in getattr(kind, keys))


KIND = LayerKind(
    name="side_by_side",
    settings=SideBySideConfig,
    holds_mixer=True,
    letter="P",  # for parallel
    description="The layers that add Mamba-2 and attention of the same normed input, as in Falcon-H1.",
    speed_keys=_of_branches("speed_keys"),
    training_keys=_of_branches("training_keys"),
    adjustable_keys=_of_branches("adjustable_keys"),
)
