"""What the rest of the project needs to know of one kind of layer."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from ssm_megatron.mixers.base import Mixer
from ssm_megatron.mixers.settings import MultiplyAdds


@dataclass(frozen=True, kw_only=True)
class LayerKind:
    """The facts that hold for every layer of a kind. What depends on sizes is asked of its settings."""

    name: str  # in a recipe's `layers`, and of its section under `model`
    settings: type  # a dataclass with the methods of `LayerConfig`; its fields are the section's keys
    mixer: type[Mixer] | None = None  # None: `ssm_megatron.mcore` builds the layer from Megatron's modules
    letter: str | None = None  # in a pattern of layers
    description: str = ""  # of its section, in the generated reference
    is_feed_forward: bool = False  # it works on each token alone
    needs_sequence_parallel: str | None = None  # what in it does under tensor parallelism, as an error names it

    # Keys of its section, such as "modal.method", that may differ from those under which weights were saved.
    speed_keys: tuple[str, ...] = ()  # change no result, so even a resumed run may set them
    training_keys: tuple[str, ...] = ()  # shape training, and no logit of given weights
    adjustable_keys: tuple[str, ...] = ()  # change the logits, but the shape and meaning of no weight

    def for_layer(self, settings: Any, index: int) -> Any:
        """The settings of a model's `index`-th layer of this kind."""
        return settings.for_layer(index) if hasattr(settings, "for_layer") else settings

    def main_operator(self, settings: Any) -> tuple[str, int]:
        """The name and state size by which a backend is chosen. Every layer has at least a norm."""
        return settings.main_operator() if hasattr(settings, "main_operator") else ("gated_rms_norm", 0)

    def resolved(self, settings: Any, hidden_size: int) -> dict[str, Any]:
        """The settings in one spelling, so that two models can be compared."""
        return settings.resolved(hidden_size) if hasattr(settings, "resolved") else asdict(settings)

    def multiply_adds(self, settings: Any, hidden_size: int, length: int) -> MultiplyAdds:
        """The settings' own count, or else one for each element of the mixer's weight matrices.

        That is exact for linear layers and convolutions, and leaves out the recurrence.
        """
        if hasattr(settings, "multiply_adds") or self.mixer is None:
            return settings.multiply_adds(hidden_size, length)
        with torch.device("meta"):
            mixer = self.mixer(hidden_size, settings, seed=0)
        weights = (mixer.get_parameter(name) for name, spec in mixer.specs.items() if not spec.dynamics)
        return MultiplyAdds(sum(weight.numel() for weight in weights if weight.dim() > 1))
