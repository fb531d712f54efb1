import pytest
import torch
from megatron.core.optimizer import clip_grads

import ssm_megatron_patches
from support.ranks import run_ranks


def _norms(parts):
    ssm_megatron_patches.apply()
    generator = torch.Generator().manual_seed(0)
    gradient = torch.randn(2**22, generator=generator) * torch.randn(2**22, generator=generator).exp()
    group = torch.distributed.group.WORLD
    found = [float(clip_grads.get_grad_norm_fp32(list(gradient.chunk(count)), 2, group)) for count in parts]
    return found, gradient.double().norm().item()


@pytest.mark.each_megatron
def test_the_norm_does_not_depend_on_how_a_large_gradient_is_cut():
    [(found, exact)] = run_ranks(1, _norms, [1, 3, 64])
    assert found == pytest.approx([exact] * 3, rel=3e-7)
