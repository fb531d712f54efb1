"""A rank's micro-batch, against its share of the whole row built in plain Python."""

import itertools

import torch
import torch.distributed as dist

from ssm_megatron.parallel import ContextParallel
from ssm_megatron_launch.data.batches import micro_batches
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import run_ranks

LENGTH, END = 24, 255


def _whole(samples, pack, multiple):
    """[B,L,3] for 3 rows, of which the last is past the data's end; and the boundaries."""
    rows = [torch.stack([s["tokens"], s["labels"], s["loss_mask"].long()], 1).tolist() for s in samples]
    rows.append([[0, 0, 0]] * LENGTH)
    if not pack:
        return torch.tensor(rows), None
    tokens, edges = [], [0]
    for row in rows:
        for place, token in enumerate(row):
            tokens.append(token)
            if token[0] == END or place == LENGTH - 1:
                tokens += [[0, 0, 0]] * (-len(tokens) % multiple)
                edges.append(len(tokens))
    return torch.tensor([tokens]), edges


def _equal_shares():
    generator = torch.Generator().manual_seed(0)
    samples = [
        {
            "tokens": torch.randint(END - 4, END + 1, [LENGTH], generator=generator),
            "labels": torch.randint(1, END, [LENGTH], generator=generator),
            "loss_mask": torch.randint(2, [LENGTH], generator=generator).float(),
        }
        for _ in range(2)
    ]
    common = ["parallel.context=2", f"data.sequence_length={LENGTH}"]
    common += ["training.micro_batch_size=3", "training.global_batch_size=3"]
    with megatron_groups(load_recipe("tiny-mamba2", common, 2)):
        for layout, pack in itertools.product(("contiguous", "zigzag", "zigzag_per_document"), (False, True)):
            recipe = load_recipe("tiny-mamba2", [*common, f"parallel.context_layout={layout}", f"data.pack={pack}"], 2)
            (found,) = micro_batches(recipe, samples, 0, 1, torch.device("cpu"))
            whole, edges = _whole(samples, pack, 4 if layout == "zigzag_per_document" else 1)
            assert edges == (found.cu_seqlens.tolist() if pack else found.cu_seqlens)
            expected = ContextParallel(dist.group.WORLD, layout).shard(whole, edges)
            assert torch.stack(found[:3], -1).tolist() == expected.tolist()
            if pack and layout == "zigzag_per_document":  # no real label is 0, and the last row needs no padding
                before_last_row = torch.arange(edges[-1])[None] < edges[-2]
                padding = ContextParallel(dist.group.WORLD, layout).shard((whole[..., 1] == 0) & before_last_row, edges)
                assert padding.any() and found.is_padding.tolist() == padding.tolist()
            else:
                assert found.is_padding is None


def test_a_rank_gets_its_share_of_the_padded_row():
    run_ranks(2, _equal_shares)
