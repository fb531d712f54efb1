"""Gathers into `.wheels/` all that `python -m benchmarks.proof` needs on a machine with no network."""

import argparse
import shutil
import sys

from benchmarks.peers import download

LIMIT = 60 * 2**20


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version; by default %(default)s")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    arguments, total = parser.parse_args(), 0
    libraries, megatron = download.runtime(arguments.python, arguments.processor)
    for folder in download.WHEELS.glob(f"{libraries.name.rpartition('-')[0]}*"):
        if folder.name != libraries.name:  # gathered for an earlier list of dependencies
            shutil.rmtree(folder)
    try:
        for peer in (download.MAMBA_SSM, download.FLA, libraries, megatron):
            size = sum(archive.stat().st_size for archive in download.archives(peer))
            print(f"{download.WHEELS / peer.name}: {size / 2**20:.1f} MiB")
            total += size
    except download.Unavailable as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if total > LIMIT:
        print(f"error: these take {total / 2**20:.1f} MiB, above the limit of {LIMIT // 2**20}", file=sys.stderr)
    return int(total > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
