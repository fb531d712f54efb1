"""TensorBoard's event file. Its own writer works in a thread, where a full disk would go unseen until later."""

import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ssm_megatron_launch.monitoring.metrics import AppendedFile, Figures


class EventFile(AppendedFile):
    def __init__(self, folder: Path, start: int) -> None:
        # TensorBoard reads files in the order of their names, and a restart can come within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{socket.gethostname()}.{os.getpid()}"
        super().__init__(folder / name)
        self._records = RecordWriter(self)
        self._add(file_version="brain.Event:2")
        self._add(step=start + 1, session_log=SessionLog(status=SessionLog.START))  # hides later steps of older files

    def record(self, step: int, figures: Figures) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in figures.items() if value is not None]
        self._add(step=step, summary=Summary(value=values))

    def _add(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
