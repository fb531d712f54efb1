"""The files of a `mamba_ssm` model, in a folder or on the Hugging Face hub."""

import json
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.dropins.norm import Device

_CONFIG, _WEIGHTS = "config.json", "pytorch_model.bin"
Name = str | PathLike[str]


def load_config_hf(model_name: Name) -> dict[str, Any]:
    return json.loads(_find(model_name, _CONFIG).read_bytes())


def load_state_dict_hf(model_name: Name, device: Device = None, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """`A_log` and `D` keep their stored type, since the modules hold them in float32."""
    stored = torch.load(_find(model_name, _WEIGHTS), map_location="cpu", weights_only=True)
    return {key: value.to(device, None if key.endswith((".A_log", ".D")) else dtype) for key, value in stored.items()}


def _find(model_name: Name, file: str) -> Path:
    if Path(model_name).is_dir():
        return Path(model_name, file)
    from huggingface_hub import hf_hub_download  # slow to import

    return Path(hf_hub_download(str(model_name), file))


def save(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Replaces an earlier model only once both files are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        Path(scratch, _CONFIG).write_text(json.dumps(config, indent=4))
        torch.save(weights, Path(scratch, _WEIGHTS))
        for file in (_WEIGHTS, _CONFIG):
            Path(scratch, file).replace(folder / file)
