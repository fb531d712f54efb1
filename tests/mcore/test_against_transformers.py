"""Our Mamba mixers beside transformers' on the same weights, gradients included."""

import pytest
import torch
import transformers
from transformers.models.falcon_mamba.modeling_falcon_mamba import FalconMambaMixer
from transformers.models.jamba.modeling_jamba import JambaMambaMixer
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from ssm_megatron.mixers import Mamba1Config, Mamba2Config
from support.mixers import build, randomized
from support.problems import assert_agree

SHAPE = {"hidden_size": 16, "state_size": 4, "use_bias": True, "num_hidden_layers": 1}
MAMBA1 = {"state_size": 4, "dt_rank": 3, "projection_bias": True}
JAMBA = {"hidden_size": 16, "mamba_d_state": 4, "mamba_dt_rank": 3, "mamba_proj_bias": True, "use_mamba_kernels": False}
PAIRS = {
    "mamba": (Mamba1Config(**MAMBA1), lambda: MambaMixer(transformers.MambaConfig(**SHAPE, time_step_rank=3), 0)),
    "falcon_mamba": (
        Mamba1Config(**MAMBA1, inner_norms="plain"),
        lambda: FalconMambaMixer(transformers.FalconMambaConfig(**SHAPE, time_step_rank=3), 0, False),
    ),
    "jamba": (
        Mamba1Config(**MAMBA1, inner_norms="learned"),
        lambda: JambaMambaMixer(transformers.JambaConfig(**JAMBA), 0),
    ),
    "mamba2": (
        Mamba2Config(state_size=4, head_dim=8, projection_bias=True),
        lambda: Mamba2Mixer(transformers.Mamba2Config(**SHAPE, head_dim=8, num_heads=4, n_groups=1, chunk_size=16), 0),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("family", PAIRS)
def test_same_outputs_and_gradients(family, backend):
    settings, make = PAIRS[family]
    ours, theirs = randomized(build(settings, backend=backend)), make()
    renamed = {f"{name}_norm.weight": f"{name.lower()}_layernorm.weight" for name in ("dt", "B", "C")}
    renamed |= {} if family == "mamba2" else {"dt_bias": "dt_proj.bias"}
    pairs = {name: (p, theirs.get_parameter(renamed.get(name, name))) for name, p in ours.named_parameters()}
    assert len(pairs) == sum(parameter.requires_grad for parameter in theirs.parameters())
    for source, target in pairs.values():
        target.data.copy_(source)

    hidden, direction = torch.randn(2, 2, 37, 16, generator=torch.Generator().manual_seed(0))
    results = []
    for side, run in enumerate([lambda x: ours(x.transpose(0, 1)).transpose(0, 1), theirs]):
        output = run(hidden.requires_grad_())
        gradients = torch.autograd.grad(output, [hidden, *(pair[side] for pair in pairs.values())], direction)
        results.append(dict(zip(["output", "hidden", *pairs], [output, *gradients], strict=True)))
    print(f"differs by {max(((results[0][k] - t).norm() / t.norm()).item() for k, t in results[1].items()):.1e}")
    assert_agree(*results, 1e-4)
