"""What the attention core hands to Transformer Engine, and which kernels serve it in a step."""

import collections
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType

from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers import AttentionConfig
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.trainer import Trainer
from support.attention import LAYOUTS
from support.problems import assert_agree
from support.ranks import run_ranks
from support.runs import QUICK, training_samples
from support.simulator import device


class Recorder(torch.nn.Module):
    def forward(self, query, key, value, mask, mask_type, packed_seq_params):
        self.tensors = query, key, value
        return query.flatten(-2)


def _layouts_are_plain():
    cases = itertools.product((1, 6), (1, 2, "packed", "packed rows"), (1, 2), (0.0, 0.5, 1.0), (None, 0.3))
    for length, rows, groups, fraction, scale in cases:
        core = CoreAttention(
            config=TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1),
            attn_mask_type=AttnMaskType.causal,
            settings=AttentionConfig(rope_fraction=fraction, scale=scale),
            options=StackOptions("auto", None, 0, transformer_engine=False),
            pg_collection=SimpleNamespace(cp=dist.group.WORLD),
            layer_number=1,
        )
        core.fused = [Recorder()]
        packing = None if rows in (1, 2) else PackedSeqParams(cu_seqlens_q=torch.tensor([0, length]))
        batch = 2 if rows == 2 else 1
        query, key, value = torch.randn(length, batch, groups, 4 * 8).split([16, 8, 8], -1)  # as Megatron cuts them
        tensors = [t.squeeze(1) if rows == "packed" else t for t in (query.reshape(length, batch, -1, 8), key, value)]
        assert core(*tensors, None, packed_seq_params=packing).shape == (length, batch, groups * 16)
        for tensor in core.fused[0].tensors:
            assert tensor.dim() == (4 if packing is None else 3)
            assert (tensor.storage_offset(), tensor.stride()) == (0, torch.empty(tensor.shape).stride())


def test_transformer_engine_gets_the_strides_of_new_tensors():
    run_ranks(1, _layouts_are_plain)


def _attention_in_a_step(folder, overrides):
    """The attention kernels of a step of two layers and two micro-batches, and the reads inside the attention core."""
    recipe = load_recipe("tiny-hybrid", [*QUICK, *overrides, f"output={folder}"], dist.get_world_size())
    ran = collections.Counter()
    with megatron_groups(recipe):
        samples = training_samples(recipe, folder)
        trainer = Trainer(recipe)
        for module in trainer.module.modules():
            if isinstance(module, CoreAttention) and module.fused:
                module.fused[0].register_forward_hook(lambda *_: ran.update(["Transformer Engine"]))
        with (
            device.reads() as reads,
            device.recording(lambda name, _: ran.update([name] * name.endswith("attention_forward"))),
        ):
            trainer.step(1, samples)
    return dict(ran), [read for read in reads if any("mcore/attention/" in frame for frame in read.stack)]


def _in_each_layout(folder, overrides):
    return [_attention_in_a_step(folder, [*overrides, f"parallel.context_layout={layout}"]) for layout in LAYOUTS]


@pytest.mark.slow
@pytest.mark.parametrize("engine", [False, True], ids=["torch", "engine"])
def test_a_packed_step_on_simulated_devices_attends_in_one_call_a_layer(tmp_path, short_documents, engine):
    overrides = [
        "model.layers=[attention,attention]",
        "data.pack=true",
        f"data.path={short_documents}",
        "parallel.context=2",
    ]
    overrides += ["training.precision=bf16", "training.micro_batch_size=1", "training.global_batch_size=2"]
    overrides += ["kernels.backend=torch", "data.sequence_length=128"]
    for found in run_ranks(2, _in_each_layout, tmp_path, overrides, device="cuda", transformer_engine=engine):
        kernels = ["_flash_attention_forward"] * 2 + ["Transformer Engine" if engine else "_flash_attention_forward"]
        assert found == [({kernel: 4}, []) for kernel in kernels]


def _with_a_window():
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "attention_dropout": 0.0}
    core = CoreAttention(
        config=TransformerConfig(**sizes, window_size=(2, 0), bf16=True, params_dtype=torch.bfloat16),
        attn_mask_type=AttnMaskType.causal,
        attention_type="self",
        options=StackOptions("auto", None, 0, transformer_engine=True),
        pg_collection=SimpleNamespace(tp=dist.group.WORLD, cp=dist.group.WORLD),
        layer_number=1,
    )
    x = torch.randn(8, 1, 1, 16, dtype=torch.bfloat16, device="cuda") / 4
    whole = core(x, x, x, None, AttnMaskType.causal).cpu()
    step = core(x[-1:], x, x, None, AttnMaskType.causal).cpu()  # a decode step, which is our operator's
    assert_agree({"y": step}, {"y": whole[-1:]}, 2e-2)


def test_megatrons_window_is_the_same_to_transformer_engine_and_to_our_operator():
    run_ranks(1, _with_a_window, device="cuda", transformer_engine=True)
