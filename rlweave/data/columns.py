"""How a replay buffer keeps one field: as it comes, or as frames that are stored once."""

import math
from typing import Any

import numpy as np
import torch

from rlweave.framework.devices import dtype_of, take, to_device, zeros

_LEAST_FRAME_BYTES = 256  # smaller frames cost more to point at than to repeat
_RECENT_FRAMES = 4096  # enough to see a frame again with several hundred environments


class Column:
    """An array or, given a device, a tensor there."""

    def __init__(self, capacity: int, example: Any, device: torch.device | None) -> None:
        given = dtype_of(example)
        self.dtype = np.dtype(np.float32) if given == np.float64 else given
        self.shape = tuple(example.shape[1:])
        self._values, self._device = zeros((capacity, *self.shape), self.dtype, device), device

    def write(self, slots: slice, rows: Any) -> None:
        self._values[slots] = to_device(rows, self._device).detach() if self._device else rows

    def read(self, slots: Any) -> Any:
        return take(self._values, slots)

    def save(self, size: int) -> Any:
        return self._values[:size]


class FramePool:
    """Gives equal frames the same `bytes` object, which Python frees when no slot holds it."""

    def __init__(self) -> None:
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def shared(self, frame: bytes) -> bytes:
        if len(self._recent) >= _RECENT_FRAMES:
            self._older, self._recent = self._recent, {}
        frame = self._older.get(frame, frame)
        return self._recent.setdefault(frame, frame)


def frame_axis(example: np.ndarray) -> int | None:
    """For a batch of uint8 images, the axis along which frames are stacked; 0 if they are not."""
    shape = example.shape[1:]
    if example.dtype != np.uint8 or len(shape) < 2:
        return None
    axis = 0
    if len(shape) == 4 or (len(shape) == 3 and min(shape[0], shape[2]) != 3):  # 3 is colour
        axis = 1 if len(shape) == 4 or shape[0] <= shape[2] else 3
    return axis if frame_bytes(example, axis) >= _LEAST_FRAME_BYTES else None


def frame_bytes(example: np.ndarray, axis: int) -> int:
    return math.prod(example.shape[1:]) // (example.shape[axis] if axis else 1)


class FrameColumn:
    """Frames are matched by content, so samples are right however the stacks were made."""

    dtype = np.dtype(np.uint8)

    def __init__(self, capacity: int, shape: tuple[int, ...], axis: int, pool: FramePool) -> None:
        self.shape, self.axis, self._pool = shape, axis, pool
        self.frames = np.empty((capacity, shape[axis - 1] if axis else 1), object)
        self._stack_first = (shape[2], *shape[:2]) if axis == 3 else shape

    def write(self, slots: Any, rows: np.ndarray) -> None:
        stacks = np.moveaxis(rows, self.axis, 1) if self.axis else rows[:, None]
        shared = [[self._pool.shared(frame.tobytes()) for frame in stack] for stack in stacks]
        self.frames[slots] = np.array(shared, object)

    def read(self, slots: np.ndarray) -> np.ndarray:
        pixels = np.frombuffer(bytearray().join(self.frames[slots].ravel()), np.uint8)
        stacks = pixels.reshape(len(slots), *self._stack_first)
        return np.ascontiguousarray(np.moveaxis(stacks, 1, 3)) if self.axis == 3 else stacks


def save_frames(columns: list[FrameColumn], size: int) -> dict[str, Any]:
    """Each distinct frame once, and for each column the numbers of its slots' frames."""
    numbers: dict[bytes, int] = {}
    tables = [
        np.array([numbers.setdefault(f, len(numbers)) for f in column.frames[:size].ravel()], int)
        for column in columns
    ]
    return {
        "pixels": np.frombuffer(bytearray().join(numbers), np.uint8),
        "lengths": np.array([len(frame) for frame in numbers], int),
        "tables": tables,
    }


def load_frames(columns: list[FrameColumn], size: int, saved: dict[str, Any]) -> None:
    frames = np.empty(len(saved["lengths"]), object)
    frames[:] = [f.tobytes() for f in np.split(saved["pixels"], saved["lengths"].cumsum())[:-1]]
    for column, table in zip(columns, saved["tables"], strict=True):
        column.frames[:size] = frames[table].reshape(size, column.frames.shape[1])
