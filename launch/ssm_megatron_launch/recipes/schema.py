"""A whole recipe, and the checks that span its sections.

After changing a key, `python -m ssm_megatron_launch.recipes.reference` rewrites the reference and the JSON Schema.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    model_validator,
)

from ssm_megatron.errors import SettingsError, UserError
from ssm_megatron.settings.keys import Section
from ssm_megatron.settings.locations import Locations
from ssm_megatron_launch.recipes.sections.data import Data
from ssm_megatron_launch.recipes.sections.execution import Kernels, Parallel, Speed
from ssm_megatron_launch.recipes.sections.model import Model
from ssm_megatron_launch.recipes.sections.records import Checkpoint, Monitoring
from ssm_megatron_launch.recipes.sections.training import Training


class Recipe(Section):
    version: Literal[1] = 1
    """The recipe format."""
    output: str = Field(min_length=1)
    """The [run folder](reference/files.md#the-run-folder)."""
    init_from: str | None = Field(None, min_length=1)
    """A converted or trained model to [start from](using.md#continue-training), with a fresh optimizer. It brings its
    tokenizer and end token; another `data.tokenizer` brings its own end token."""
    model: Model
    """The layers and their sizes."""
    parallel: Parallel = Parallel()
    """How ranks share the work. A job has tensor x context x pipeline x data of them."""
    kernels: Kernels = Kernels()
    """Which code runs the model."""
    speed: Speed = Speed()
    """Megatron's [speed switches](devices.md#speed-switches). By default each is on where it is safe and its library
    is present; true makes anything else an error."""
    data: Data
    """The corpus and its tokens."""
    training: Training
    """The optimizer and its schedule."""
    checkpoint: Checkpoint = Checkpoint()
    """When [checkpoints](training.md#checkpoints) are saved."""
    monitoring: Monitoring = Monitoring()
    """What is [recorded](training.md#watch-a-run) beside the metrics."""

    _locations: Locations = PrivateAttr(Locations())

    def replaced(self, **sections: dict[str, Any]) -> Self:
        """A copy with other values for some keys of these sections. They are not checked."""
        update = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=update)

    @contextlib.contextmanager
    def citing(self) -> Iterator[None]:
        """A UserError that names keys leaves with the files and lines that set them."""
        try:
            yield
        except SettingsError:  # it has its location
            raise
        except UserError as error:
            if (cited := self._locations.cite(str(error))) == str(error):
                raise
            raise SettingsError(cited) from None

    @model_validator(mode="after")
    def _check_prediction_depth(self) -> Self:
        if (prediction := self.model.prediction) and prediction.depth >= (length := self.data.sequence_length):
            raise ValueError(f"model.prediction.depth={prediction.depth} must be below data.sequence_length={length}")
        return self

    @model_validator(mode="after")
    def _check_recomputed_kinds(self) -> Self:
        listed = () if isinstance(self.training.recompute, bool) else self.training.recompute
        if foreign := [kind for kind in listed if kind not in self.model.layers]:
            kinds = ", ".join(dict.fromkeys(self.model.layers))
            raise ValueError(f"training.recompute lists {foreign[0]}, but the model's kinds of layer are {kinds}")
        return self

    @model_validator(mode="after")
    def _check_profile_steps(self) -> Self:
        if (last := max(self.monitoring.profile_steps, default=0)) > self.training.steps:
            raise ValueError(f"monitoring.profile_steps has step {last}, past training.steps={self.training.steps}")
        return self


class RecipeFile(Recipe):
    """The keys of one file, which may leave any of them to its base or to the command line."""

    base: str | None = None
    """A recipe to start from: a path, relative to this file, or the name of a shipped one."""
