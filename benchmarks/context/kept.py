"""What attention and the loss hold at 1,048,576 tokens, for Nemotron-H 8B at TP2 x CP32.

It is counted as `plan` counts, on meta tensors and in torch's fake process group.

    python -m benchmarks.context.kept
"""

from collections.abc import Iterator

from benchmarks.figures import Figure, Record, table
from ssm_megatron_launch.planning.rehearsal import Part, rehearse
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_patches.devices.meta import adapt_to_meta

_SETTINGS = ["model.layers=[attention]", "parallel.context=32", "data.sequence_length=1048576"]
_LAYERS = {
    "attention": [],
    "attention, packed": ["data.pack=true"],
    "attention, window of 4,096": ["model.attention.window=4096"],
    "attention, Kimi Linear's latent form": [
        "model.attention={kv_heads: null, head_dim: 192, shared_key_dim: 64, value_dim: 128, kv_rank: 512}"
    ],
}


def _of_part(case: str, part: Part) -> Iterator[Figure]:
    yield Figure("A million tokens, kept for backward", case, "GiB", part.forward.change / 2**30)
    yield Figure("A million tokens, peak", case, "GiB", (part.forward + part.backward).peak / 2**30)


def _figures() -> list[Figure]:
    figures: list[Figure] = []
    with adapt_to_meta():
        for case, settings in _LAYERS.items():
            rehearsal = rehearse(load_recipe("nemotron-h-8b", [*_SETTINGS, *settings], needs_data=False), 1)
            figures += _of_part(case, rehearsal.layers[0])
    return [*figures, *_of_part("last norm, output layer and loss", rehearsal.head)]


def run(record: Record) -> None:
    for figure in _figures():
        record.add(figure)


if __name__ == "__main__":
    print(table(_figures()))
