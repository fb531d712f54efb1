"""Reads a checkpoint's weights into a model."""

from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from ssm_megatron.mcore.checkpoints import load_state


def load_weights(module: Any, checkpoint: Path) -> None:
    """The embeddings may have more rows than were stored, and those become zero."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = load_state({"model": module.sharded_state_dict(metadata=metadata)}, checkpoint)
    module.load_state_dict(state["model"])
