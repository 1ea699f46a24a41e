"""`metrics.jsonl` and the TensorBoard file, which can be wound back to a checkpoint's moment."""

import io
import json
import math
import os
import time
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlweave.framework.checkpoints import checkpoint_path, folder_taken, superseded_path
from rlweave.framework.errors import CheckpointError, RlweaveWarning
from rlweave.framework.files import replacing

Row = dict[str, Any]
METRICS = "metrics.jsonl"


class LogFiles:
    """A checkpoint records how long both files were. Cutting them there leaves no doubled step."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._paths = folder / METRICS, folder / "tensorboard" / "events.out.tfevents.0"
        self._lengths = [0, 0]
        self._checksum = 0  # of metrics.jsonl, to tell this run's file from another's
        self._is_continued = False  # whether a file that is already there may be this run's
        self._is_rewound = False

    def require_room(self, iteration: int) -> bool:
        """Refuse another run's log. Returns whether one is to be overwritten."""
        found = self._read()
        # Beside the checkpoint that was resumed, even a log that has been changed is this run's.
        is_home = checkpoint_path(self._folder, iteration).is_file()
        if self._is_continued and (self._is_intact(found) or is_home):
            return False
        if found and not self._overwrite:
            raise folder_taken(self._folder)
        return self._overwrite

    def rewind(self, iteration: int) -> None:
        """Cut both files back to this run's last row. Other rows go to a file of their own."""
        found = b"" if self.require_room(iteration) else self._read()
        is_intact = self._is_intact(found)
        lines = found[: self._lengths[0]] if is_intact else self._recovered(iteration)
        if not is_intact and found and zlib.crc32(lines) != self._checksum:
            is_lossy = True
            message = f"{self._paths[0]} is not as the run left it, so its curves may have a gap"
            warnings.warn(message, RlweaveWarning, stacklevel=2)
        else:  # the row that closed a run is written again, and is no loss
            rest = _rows(found[len(lines) :] if is_intact else found)
            is_lossy = any(row["iteration"] > iteration for row in rest)
        if is_lossy:
            with replacing(superseded_path(self._paths[0])) as file:
                file.write(found)
        events = self._paths[1].read_bytes()[: self._lengths[1]] if self._paths[1].exists() else b""
        if not lines or len(events) < self._lengths[1]:
            events = _events(_rows(lines), is_first=True)
        for path, data in zip(self._paths, (lines, events), strict=True):
            _cut(path, data)
        self._lengths, self._checksum = [len(lines), len(events)], zlib.crc32(lines)
        self._is_continued = self._is_rewound = True

    def _read(self) -> bytes:
        return self._paths[0].read_bytes() if self._paths[0].exists() else b""

    def _is_intact(self, found: bytes) -> bool:
        return zlib.crc32(found[: self._lengths[0]]) == self._checksum

    def _recovered(self, iteration: int) -> bytes:
        """The rows up to the checkpoint, from a file that a copy or an editor has changed."""
        lines = [_line(row) for row in logged_rows(self._folder, iteration)]
        if zlib.crc32(b"".join(lines[:-1])) == self._checksum:
            del lines[-1:]  # the row that closed the run
        return b"".join(lines)

    def append(self, row: Row, *, provisional: bool = False) -> None:
        if not self._is_rewound:
            self.rewind(row["iteration"] - (not provisional))
        line = _line(row)
        for k, data in enumerate((line, _events([row], is_first=not self._lengths[1]))):
            try:
                with self._paths[k].open("ab") as file:
                    file.write(data)
            except OSError as error:
                raise CheckpointError(
                    f"cannot write {self._paths[k]}: {error.strerror}; fix that, then resume"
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


def logged_rows(folder: Path, iteration: float = math.inf) -> list[Row]:
    """The whole rows of a run's log, up to that iteration."""
    data = (folder / METRICS).read_bytes() if (folder / METRICS).is_file() else b""
    return [row for row in _rows(data) if row["iteration"] <= iteration]


def _cut(path: Path, data: bytes) -> None:
    """In place if possible, since TensorBoard keeps its file open. Never through a link."""
    if path.is_file() and not path.is_symlink() and path.read_bytes().startswith(data):
        with suppress(OSError):  # a copy may be read-only
            return os.truncate(path, len(data))
    with replacing(path) as file:
        file.write(data)


def _line(row: Row) -> bytes:
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in row.items()}
    return json.dumps(finite).encode() + b"\n"


def _rows(data: bytes) -> list[Row]:
    """The lines that are whole rows."""
    rows = []
    for line in data.splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            is_row = isinstance(row, dict) and isinstance(row.get("iteration"), int)
            if is_row and all(isinstance(value, int | float | None) for value in row.values()):
                rows.append(row)
    return rows


def axis_of(row: Row) -> str:
    """The x-axis: steps if the run counts them, or else updates or iterations."""
    return next((name for name in ("env_step", "train_iter") if name in row), "iteration")


def step_of(row: Row) -> int:
    return int(row[axis_of(row)])


def _events(rows: Sequence[Row], *, is_first: bool) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    now, data = time.time(), io.BytesIO()
    if is_first and rows:
        version = Event(wall_time=now, file_version="brain.Event:2")
        RecordWriter(data).write(version.SerializeToString())
    for row in rows:
        event = Event(wall_time=now, step=step_of(row))
        for name, value in row.items():
            tag = name if "/" in name else f"run/{name}"
            event.summary.value.add(tag=tag, simple_value=math.nan if value is None else value)
        RecordWriter(data).write(event.SerializeToString())
    return data.getvalue()
