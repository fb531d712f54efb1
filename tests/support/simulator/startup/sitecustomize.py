"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import os
import traceback

try:
    from support import simulator

    simulator.install(os.environ[simulator.DEVICE])
except Exception:  # Python would print a line and go on, and the test would pass on the CPU
    traceback.print_exc()
    os._exit(1)
