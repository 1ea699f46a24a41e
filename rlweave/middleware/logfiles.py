"""`metrics.jsonl` and the TensorBoard file, which can be wound back to a checkpoint's moment."""

import io
import json
import math
import os
import time
import zlib
from pathlib import Path
from typing import Any

from rlweave.framework.checkpoints import folder_taken
from rlweave.framework.errors import CheckpointError


class LogFiles:
    """A checkpoint records how long both files were. Cutting them there leaves no doubled step."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._paths = folder / "metrics.jsonl", folder / "tensorboard" / "events.out.tfevents.0"
        self._lengths = [0, 0]
        self._checksum = 0  # of metrics.jsonl, to tell this run's file from another's
        self._is_continued = False  # whether a file that is already there may be this run's
        self._is_rewound = False

    def rewind(self) -> None:
        """Cut both files back to this run's last row, or refuse if they are another run's."""
        rows = self._paths[0].read_bytes() if self._paths[0].exists() else b""
        if not (self._is_continued and zlib.crc32(rows[: self._lengths[0]]) == self._checksum):
            if rows and not self._overwrite:
                raise folder_taken(self._folder)
            self._lengths, self._checksum = [0, 0], 0
            if self._overwrite:
                (self._folder / "log.txt").unlink(missing_ok=True)
        self._paths[1].parent.mkdir(parents=True, exist_ok=True)
        for k, path in enumerate(self._paths):
            path.touch()
            self._lengths[k] = min(self._lengths[k], path.stat().st_size)
            os.truncate(path, self._lengths[k])
        self._is_continued = self._is_rewound = True

    def append(self, row: dict[str, float], *, provisional: bool = False) -> None:
        if not self._is_rewound:
            self.rewind()
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        line = json.dumps(finite).encode() + b"\n"
        for k, data in enumerate((line, _event(row, is_first=not self._lengths[1]))):
            try:
                with self._paths[k].open("ab") as file:
                    file.write(data)
            except OSError as error:
                raise CheckpointError(
                    f"cannot write {self._paths[k]}: {error.strerror}; mend that, then resume"
                ) from error
            self._lengths[k] += 0 if provisional else len(data)
        if provisional:
            self._is_rewound = False
        else:
            self._checksum = zlib.crc32(line, self._checksum)

    def state_dict(self) -> dict[str, Any]:
        for path in self._paths if self._is_rewound else ():
            with path.open("ab") as file:  # a checkpoint must not outlive the rows that it counts
                os.fsync(file.fileno())
        return {"lengths": list(self._lengths), "checksum": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lengths, self._checksum = list(state["lengths"]), state["checksum"]
        self._is_continued, self._is_rewound = True, False


def step_of(row: dict[str, Any]) -> int:
    """A row's place on the x-axis: steps if the run counts them, or else updates or iterations."""
    return int(row.get("env_step", row.get("train_iter", row["iteration"])))


def _event(row: dict[str, float], is_first: bool) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=step_of(row))
    for name, value in row.items():
        event.summary.value.add(tag=name if "/" in name else f"run/{name}", simple_value=value)
    data = io.BytesIO()
    version = [Event(wall_time=event.wall_time, file_version="brain.Event:2")] * is_first
    for record in (*version, event):
        RecordWriter(data).write(record.SerializeToString())
    return data.getvalue()
