"""A run's choices of Triton kernels, which its log shows and its checkpoints keep."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from ssm_megatron.ops.backends import choices
from ssm_megatron.ops.backends.choices import Record
from ssm_megatron.storage.files import reading, write_file
from ssm_megatron_launch.checkpointing.consensus import union_over_ranks

FILE = "tuning.json"


def begin(tuning: bool | str | None) -> None:
    choices.configure(tuning)
    choices.outcomes.disabled = True  # `summary` says it once for all ranks
    choices.logger.setLevel(logging.NOTSET if os.environ.get("LOCAL_RANK", "0") == "0" else logging.ERROR)


def read(checkpoint: Path) -> list[Record]:
    """A run that chose nothing has no file."""
    with reading(checkpoint, FILE):
        return choices.loads((checkpoint / FILE).read_text()) if (checkpoint / FILE).exists() else []


def resume(records: list[Record]) -> None:
    policy = choices.policy()
    policy.resumed = {record.key: record for record in records}


def own() -> list[Record]:
    """With those that only earlier starts used, since the run may return to their GPUs or their layout."""
    policy = choices.policy()
    return [*policy.resumed.values(), *policy.used.values()]


def write(checkpoint: Path, by_rank: Iterable[list[Record]]) -> None:
    if records := _merged(by_rank):
        write_file(checkpoint / FILE, choices.dumps(records).encode())


def summary() -> list[str]:
    """A collective, for after the first step."""
    policy = choices.policy()
    used, lines = union_over_ranks({record.key: record for record in policy.used.values()}).values(), []
    then, now = ({record.setting for record in records} for records in (policy.resumed.values(), used))
    if then and not now:
        lines.append("The checkpoint's choice of kernels is not used, since this start tunes none")
    elif then and not now <= then:
        lines.append(f"Kernels were chosen for {' and '.join(sorted(then))}, and now for {' and '.join(sorted(now))}")
    for record in used:
        source = "as in the checkpoint" if policy.resumed.get(record.key) == record else "chosen"
        lines.append(f"Kernels, {source if policy.pinned_to is None else 'pinned'}, for {record.describe()}")
        lines += [f"  warning: rejected {rejection}" for rejection in record.rejected]
    return lines


def _merged(by_rank: Iterable[list[Record]]) -> list[Record]:
    return list({record.key: record for records in by_rank for record in records}.values())
