"""`python -m support.simulator [--npu] [--transformer-engine] COMMAND...` runs a command on simulated devices.

With no command it only builds the simulator and fetches Transformer Engine.
"""

import argparse
import os

from support import simulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--npu", action="store_true")
parser.add_argument("--transformer-engine", action="store_true")
parser.add_argument("command", nargs=argparse.REMAINDER)
given = parser.parse_args()
variables = simulator.environment("npu" if given.npu else "cuda", given.transformer_engine or not given.command)
if given.command:
    os.execvpe(given.command[0], given.command, os.environ | variables)
