"""Scalars for TensorBoard. Its own writers import TensorFlow wherever that is installed, so this frames the events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from url_models.errors import printable


class EventLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time_ns()}"
        self._append(file_version="brain.Event:2")
        # TensorBoard then drops what an interrupted run logged after its last checkpoint.
        self._append(step=first_step, session_log={"status": "START"})

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._append(
            step=step,
            summary={"value": [{"tag": printable(tag), "simple_value": scalar} for tag, scalar in scalars.items()]},
        )

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.path.open("ab") as file:
            RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
