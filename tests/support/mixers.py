import torch

from ssm_megatron.mixers import Mamba2Config
from ssm_megatron.mixers.parameters import draw, normal

_SMALL = {"state_size": 4, "head_dim": 4}

# For a hidden size of 16. Between them they change every setting.
MAMBA2_VARIANTS = {
    "plain": Mamba2Config(**_SMALL),
    "groups-and-biases": Mamba2Config(
        **_SMALL, groups=2, projection_bias=True, D_per_channel=True, norm="before_gate", conv_width=3, norm_eps=0.1
    ),
    "no-norm": Mamba2Config(**_SMALL, groups=4, norm="off", conv_bias=False, dt_limit=(0.05, 0.2), chunk_size=8),
    "mlp-branch": Mamba2Config(**_SMALL, expand=2.5, ssm_size=16, projection_bias=True),
}


@torch.no_grad()
def randomized(mixer):
    """Distinct values everywhere and slow decay, the same under any tensor-parallel size."""
    for name, spec in mixer.specs.items():
        parameter = mixer.get_parameter(name)
        shape = list(parameter.shape)
        if spec.split:
            shape[spec.split.dim] = spec.split.size
        whole = draw(normal(0.4), shape, 0, name) - (2 if name in ("A_log", "dt_bias") else 0)
        parameter.copy_(spec.split.take(whole, mixer.tp_rank, mixer.tp_size) if spec.split else whole)
    return mixer
