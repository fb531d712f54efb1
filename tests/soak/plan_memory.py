"""Compares `plan`'s memory with the peak that torch's allocator reaches on real CPU ranks."""

import os

from ssm_megatron_launch.monitoring.units import format_bytes
from ssm_megatron_launch.planning.estimate import estimate
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_patches.devices.meta import adapt_to_meta
from support.planned import real_memory
from support.ranks import run_ranks

COMMON = ["kernels.backend=torch", "training.global_batch_size=2", "training.micro_batch_size=1"]
COMMON.append("speed={fused_loss: false, fused_activation: false}")  # a CPU has neither
LONG, SHORT = "data.sequence_length=4096", "data.sequence_length=1024"
DEEP = f"{LONG} model.hidden_size=256"
CASES = [
    f"tiny-mamba2 {DEEP} model.layers=MMMMMMMM",
    f"tiny-mamba2 {DEEP} model.layers=MMMMMMMM training.recompute=true",
    f"tiny-mamba2 {DEEP} model.layers=MMMMMMMM parallel.context=2",
    f"tiny-mamba2 {DEEP} model.layers=MMMMMMMM parallel.pipeline=2",
    f"tiny-mamba2 {LONG} model.vocab_size=16384",
    f"tiny-mamba1 {LONG} model.layers=SSSS",
    f"tiny-hyena {LONG}",
    f"tiny-hybrid {LONG} training.precision=bf16",
    f"tiny-hybrid {LONG} parallel.tensor=2 parallel.context=2 parallel.sequence=true",
    f"tiny-hybrid {LONG} model.layers=ME*E",
    "tiny-hybrid data.sequence_length=64 model.hidden_size=768 parallel.data=2",
    "mamba2-130m data.sequence_length=256 training.precision=fp32",
    "tiny-mamba2 data.sequence_length=512 model.layers=M-M- kernels.backend=triton",
    f"tiny-moe {SHORT} parallel.data=2 parallel.expert=2",
    f"tiny-mamba2 {SHORT} model.layers=M-M-M-M parallel.pipeline=2 parallel.virtual_pipeline=2",
    f"tiny-hybrid {SHORT} training.recompute=[mamba2,mlp]",
    "tiny-hybrid data.sequence_length=64 model.hidden_size=256 parallel.data=2 training.optimizer=muon",
]


def main(first: int = 0, last: int = len(CASES) - 1, in_cpu_blocks: bool = False) -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    for case in CASES[first : last + 1]:
        name, *overrides = case.split()
        recipe = load_recipe(name, [*COMMON, *overrides], needs_data=False)
        with adapt_to_meta():
            planned = max(stage.memory.total for stage in estimate(recipe))
        ranks = run_ranks(recipe.parallel.ranks, real_memory, recipe, in_cpu_blocks, timeout=600)
        real = max(peak for _, peak in ranks)
        print(f"{format_bytes(planned):>9} for {format_bytes(real):>9}  {planned / real - 1:+6.1%}  {case}", flush=True)
