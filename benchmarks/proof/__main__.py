"""Checks this library on the machine's GPU, measures it beside its peers, trains with it, and writes one report."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.download import Unavailable
from benchmarks.proof import report
from benchmarks.proof.commands import bare_environment, run_logged

STAGES = {
    "operators": "outputs and gradients of every operator against the reference",
    "speed": "the operators' speed beside their peers'",
    "training": "real training with a resume, beside stock Megatron's mixer on mamba-ssm's kernels",
}
SECONDS = 570
_TO_WIND_UP = 20  # of those, for a stage to start Python and to record what it left out


def main() -> int:
    arguments = _parsed()
    output: Path = arguments.output.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            environment = bare_environment(Path(scratch))
        except Unavailable as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        failed = [stage for stage in arguments.stages or STAGES if not _run(stage, output, arguments, environment)]
    print(f"Wrote {output / report.NAME}." + f" These stages failed: {', '.join(failed)}." * bool(failed))
    return int(bool(failed))


def _parsed() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {about}" for name, about in STAGES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.proof",
        description=__doc__,
        epilog=f"stages:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default, all")
    parser.add_argument("--output", type=Path, default=Path("runs/proof"), help="other stages' results there are kept")
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to train on; by default Python's library")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="each stage's limit; by default %(default)s")
    parser.add_argument("--toy", action="store_true", help="a rehearsal on the CPU, whose figures mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(sorted(unknown))}; choose from {', '.join(STAGES)}")
    if arguments.data and not arguments.data.is_file():
        parser.error(f"there is no file {arguments.data}")
    if arguments.data and "training" not in (arguments.stages or STAGES):
        parser.error("only the training stage reads --data")
    if not arguments.seconds > _TO_WIND_UP:
        parser.error(f"--seconds must be above {_TO_WIND_UP}")
    if arguments.output.exists() and not arguments.output.is_dir():
        parser.error(f"{arguments.output} is not a folder")
    import torch  # after --help and the quick refusals

    if not arguments.toy and not (torch.cuda.is_available() and torch.version.cuda):
        parser.error("torch finds no NVIDIA GPU on this machine; --toy rehearses on the CPU")
    return arguments


def _run(stage: str, output: Path, arguments: argparse.Namespace, environment: dict[str, str]) -> bool:
    print(f"# {stage}: {STAGES[stage]}", flush=True)
    output.mkdir(parents=True, exist_ok=True)
    (output / f"{stage}.jsonl").write_text("")
    about = {"version": 1, "machine": report.machine(arguments.toy), "status": "was interrupted", "seconds": None}
    (output / f"{stage}.json").write_text(json.dumps(about))

    settings = {"output": str(output), "toy": arguments.toy, "seconds": arguments.seconds - _TO_WIND_UP}
    settings["data"] = arguments.data and str(arguments.data.resolve())
    command = [sys.executable, "-m", "benchmarks.proof.stages", stage, json.dumps(settings)]
    environment = environment | ({"CUDA_VISIBLE_DEVICES": ""} if arguments.toy else {})
    began = time.monotonic()
    try:
        code = run_logged(command, output / f"{stage}.log", arguments.seconds, environment)
        about["status"] = {0: "passed", None: "ran out of time"}.get(code, "failed")
        about["seconds"] = time.monotonic() - began
        (output / f"{stage}.json").write_text(json.dumps(about))
    finally:
        report.write(output, STAGES)
    print(f"  {about['status']}, in {about['seconds']:.0f} s", flush=True)
    return code == 0


if __name__ == "__main__":
    sys.exit(main())
