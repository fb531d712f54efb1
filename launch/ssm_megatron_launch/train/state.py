"""What a checkpoint holds of a trainer: its weights and its optimizer's state."""

from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from ssm_megatron.mcore.checkpoints import Snapshot, load_state
from ssm_megatron_launch.job.model import load_weights
from ssm_megatron_launch.train.trainer import Trainer


def snapshot(trainer: Trainer, copy: bool) -> Snapshot:
    trainer.gather_weights()
    state = sharded_state(trainer, is_loading=False)
    if scaler := state["optimizer"].get("grad_scaler"):
        scaler["scale"] = scaler["scale"].cpu()  # every rank unpickles the first one's, and would open its GPU
    return Snapshot(state, copy, trainer.module.unpadded_vocab_size)


def load(trainer: Trainer, folder: Path) -> None:
    state = load_state(sharded_state(trainer, is_loading=True), folder)
    trainer.module.load_state_dict(state["model"])
    # Of the saved groups only the step counts: the recipe decides the rates and betas.
    saved = state["optimizer"]["optimizer"]
    step = max(group.get("step", 0) for group in saved["param_groups"])  # apex counts none in an empty one
    saved["param_groups"] = [group | {"step": step, "params": []} for group in trainer.optimizer.param_groups]
    trainer.optimizer.load_state_dict(state["optimizer"])


def start_from(trainer: Trainer, folder: Path) -> None:
    """Takes the weights alone."""
    load_weights(trainer.module, folder)
    trainer.optimizer.reload_model_params()  # its float32 copies were made from the initial values


def sharded_state(trainer: Trainer, is_loading: bool) -> dict[str, Any]:
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
    }
    state = {"model": trainer.module.sharded_state_dict(metadata=metadata)}
    return state | {"optimizer": trainer.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}
