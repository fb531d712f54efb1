import os
import tempfile
from pathlib import Path

from benchmarks.checkpoints.converting import converting
from benchmarks.checkpoints.drawing import building
from benchmarks.checkpoints.shares import Costs, resuming, saving, worst_in_shares
from benchmarks.context.ranks import on_ranks

_A_24TH = ["model={layers: M-, vocab_size: 5461}"]  # of its mixers, its MLPs and its vocabulary


def _shares(folder: Path) -> None:
    print(f"The most that any rank takes, in shares\n{'':36}", *(f"{name:>8}" for name in Costs._fields))
    cases = [
        ("save at DP4", saving, 4, 4, []),
        ("resume at DP4", resuming, 4, 4, []),
        ("save at DP8", saving, 8, 8, []),
        ("resume at DP8", resuming, 8, 8, []),
        ("resume DP8's at DP4", resuming, 8, 4, []),
        ("resume DP8's at TP2 x DP2", resuming, 8, 4, ["parallel.tensor=2"]),
    ]
    for title, measure, writers, ranks, overrides in cases:
        run = folder / str(writers)
        costs = worst_in_shares(on_ranks(ranks, measure, run, overrides), run)
        print(f"{title:36}", *(f"{cost:8.2f}" for cost in costs), flush=True)


def _converting(folder: Path) -> None:
    (memory,) = on_ranks(1, converting, folder, 1024, 64)
    print("convert, in MiB:", ", ".join(f"{name} {size:.0f}" for name, size in memory._asdict().items()), flush=True)


def _drawing() -> None:
    for overrides, is_loaded in [(_A_24TH, False), (_A_24TH, True), ([], True)]:
        ((parameters, drawn, seconds),) = on_ranks(1, building, "nemotron-h-8b", overrides, is_loaded)
        purpose = "to load" if is_loaded else "for a new run"
        print(f"Building {parameters:,} parameters {purpose} draws {drawn:,} values in {seconds:.2f} s", flush=True)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
    for part in (_shares, _converting):
        with tempfile.TemporaryDirectory() as name:
            part(Path(name))
    _drawing()


if __name__ == "__main__":
    main()
