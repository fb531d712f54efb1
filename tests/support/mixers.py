import torch

from ssm_megatron.mixers import (
    GatedDeltaConfig,
    HyenaConfig,
    ImplicitFilter,
    Mamba1Config,
    Mamba2Config,
    Mamba3Config,
    MediumFilter,
    Mixer,
    ModalFilter,
    ShortConvConfig,
    ShortFilter,
)
from ssm_megatron.mixers.parameters import draw, normal

_SMALL = {"state_size": 4, "head_dim": 4}
_DELTA = {"key_head_dim": 4, "value_head_dim": 6}

# For a hidden size of 16. Between them they change every setting.
VARIANTS = {
    "mamba2": Mamba2Config(**_SMALL),
    "mamba2-groups-and-biases": Mamba2Config(
        **_SMALL, groups=2, projection_bias=True, D_per_channel=True, norm="before_gate", conv_width=3, norm_eps=0.1
    ),
    "mamba2-no-norm": Mamba2Config(**_SMALL, groups=4, norm="off", conv_bias=False, dt_limit=(0.05, 0.2), chunk_size=8),
    "mamba2-mlp-branch": Mamba2Config(**_SMALL, expand=2.5, ssm_size=16, projection_bias=True),
    "mamba2-multipliers": Mamba2Config(**_SMALL, in_proj_multipliers=(0.7, 1.3, 0.5, 1.9, 0.3), out_proj_bias=True),
    "mamba3": Mamba3Config(state_size=8, head_dim=8, expand=1, A_floor=0.3),
    "mamba3-mimo": Mamba3Config(
        state_size=8, head_dim=8, groups=2, rank=2, rope_fraction=1, A_activation="heavy_tail", output_norm=True
    ),
    "mamba1": Mamba1Config(state_size=4, conv_bias=False, dt_limit=(0.05, 0.3)),
    "mamba1-jamba": Mamba1Config(state_size=3, dt_rank=5, inner_norms="learned", projection_bias=True, norm_eps=0.1),
    "mamba1-falcon": Mamba1Config(state_size=4, dt_rank=2, inner_norms="plain", expand=1, conv_width=2),
    "short_conv": ShortConvConfig(),
    "short_conv-biases": ShortConvConfig(conv_width=5, conv_bias=True, projection_bias=True),
    "gated-delta": GatedDeltaConfig(**_DELTA, key_heads=2, value_heads=4, negative_eigenvalues=True, norm_eps=0.1),
    "gated-delta-kimi": GatedDeltaConfig(
        **_DELTA, key_heads=4, decay="channel", decay_rank=4, gate="sigmoid", gate_rank=8, projection_bias=True
    ),
    "gated-delta-no-decay": GatedDeltaConfig(
        **_DELTA, key_heads=1, value_heads=4, decay="off", gate_rank=4, conv_width=3, conv_bias=True, chunk_size=16
    ),
    "hyena-real": HyenaConfig(modal=ModalFilter(modes=3), in_proj_bias=True, out_proj_bias=True),
    "hyena-complex": HyenaConfig(modal=ModalFilter(modes=2, complex=True, groups=2), interleave=4, conv_bias=False),
    "hyena-fft": HyenaConfig(modal=ModalFilter(modes=2, complex=True, groups=4, method="fft", skip=False)),
    "hyena-truncated": HyenaConfig(modal=ModalFilter(modes=2, complex=True, groups=1, truncate=5), conv_width=2),
    "hyena-short": HyenaConfig(filter="short", short=ShortFilter(groups=8, skip=False), interleave=1),
    "hyena-medium": HyenaConfig(filter="medium", medium=MediumFilter(groups=2)),
    "hyena-implicit": HyenaConfig(filter="implicit", implicit=ImplicitFilter(taps=11, width=6, bands=2, groups=2)),
}


def build(settings, **options):
    return Mixer.by_settings[type(settings)](16, settings, **options)


@torch.no_grad()
def randomized(mixer):
    """Distinct values everywhere and slow decay, the same under any tensor-parallel size."""
    for name, spec in mixer.specs.items():
        parameter = mixer.get_parameter(name)
        shape = list(parameter.shape)
        if spec.split:
            shape[spec.split.dim] = spec.split.size
        whole = draw(normal(0.4), shape, 0, name) - (2 if name.endswith(("A_log", "dt_bias", "log_rates")) else 0)
        parameter.copy_(spec.split.take(whole, mixer.tp_rank, mixer.tp_size) if spec.split else whole)
    return mixer
