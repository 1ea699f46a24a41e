"""Refuses numbers of environments and of workers that cannot fit, before they are built."""

import resource
from collections.abc import Callable
from contextlib import closing

import psutil
from gymnasium.vector import VectorEnv

from rlweave.framework.errors import ConfigError
from rlweave.framework.limits import require_room

# The least that one of each takes.
SEPARATE_BYTES, VECTOR_BYTES, ATARI_BYTES, _WORKER_BYTES = 2048, 128, 1 << 20, 30 << 20
_MEASURABLE_BYTES = 32 << 20
_FILES_FOR_A_WORKER, _OTHER_FILES = 2, 32


def require_room_for_envs(count: int, each: int) -> None:
    require_room(count * each, "this number of environments", {"num_envs": count})


def require_room_for_workers(workers: int) -> None:
    settings = {"the environments' workers (--env-workers)": workers}
    require_room(workers * _WORKER_BYTES, "this number of processes", settings)
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], workers * _FILES_FOR_A_WORKER
    if workers and limit != resource.RLIM_INFINITY and needed + _OTHER_FILES > limit:
        raise ConfigError(
            f"{workers} workers need {needed + _OTHER_FILES} open files, but this process's limit "
            f"(ulimit -n) is {limit}; lower workers (--env-workers)"
        )


class Growth:
    """Tells from the memory that the first environments take whether all `total` can fit."""

    def __init__(self, total: int) -> None:
        self._total, self._start, self.is_known = total, 0, False
        self._process = psutil.Process()

    def see(self, built: int) -> None:
        """Call it first with one, whose imports and caches do not count."""
        if self.is_known:
            return
        used = self._process.memory_info().rss  # not the peak, which an earlier one would hide
        if built == 1:
            self._start = used
        elif used - self._start > _MEASURABLE_BYTES:
            self.is_known = True
            require_room_for_envs(self._total, (used - self._start) // built)


def require_room_for_vector(build: Callable[[int], VectorEnv], count: int) -> None:
    """A vector environment is built at one stroke, so much smaller ones are measured first."""
    growth, size = Growth(count), 1
    while count >= 4096 and size * 8 <= count and not growth.is_known:
        with closing(build(size)):
            growth.see(size)
        size *= 8
