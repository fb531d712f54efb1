"""Whether the environment makes this process a rank of a job. Schedulers and containers often set only a part of it."""

import os
from typing import NamedTuple

from ssm_megatron_launch.errors import UserError

_RANKS = ("RANK", "WORLD_SIZE")
_LOCAL = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")


class JobRank(NamedTuple):
    rank: int
    size: int


def job_rank() -> JobRank | None:
    """None for a process that runs alone. Raises if it is one of several that cannot find each other."""
    given = {name: value for name in (*_RANKS, *_ADDRESS) if (value := os.environ.get(name, "").strip())}
    missing = [name for name in (*_RANKS, *_ADDRESS) if name not in given]
    rank, size = given.get("RANK", "-1"), given.get("WORLD_SIZE", "1")
    if rank == "-1" or (missing and (rank, size) == ("0", "1")):  # -1 is other trainers' word for no rank
        return None
    if missing:
        problem = f"a job also needs {' and '.join(missing)}"
    elif not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        problem = "both must be numbers, and RANK the smaller"
    elif not (given["MASTER_PORT"].isdecimal() and int(given["MASTER_PORT"]) < 1 << 16):
        problem = f"MASTER_PORT={given['MASTER_PORT']} is not a port"
    elif odd := [name for name in _LOCAL if not os.environ.get(name, "0").strip().isdecimal()]:
        problem = f"{odd[0]}={os.environ[odd[0]]} is not a number from 0 up"
    else:
        return JobRank(int(rank), int(size))
    found = " and ".join(f"{name}={given[name]}" for name in _RANKS if name in given)
    raise UserError(f"the environment has {found}, but {problem}. Start it with torchrun, or unset RANK to run alone")


def leave_job() -> None:
    """Removes the job from this process's environment, so that all that reads it there finds a process alone."""
    for name in (*_RANKS, "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        os.environ.pop(name, None)
    if not os.environ.get("LOCAL_RANK", "0").isdecimal():  # a number still chooses the device
        del os.environ["LOCAL_RANK"]
