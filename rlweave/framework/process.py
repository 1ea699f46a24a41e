"""Process-wide settings. Importing rlweave changes none of them."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlweave.framework.options import Count, check

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process(*, threads: int = 1) -> None:
    """Set torch's number of `threads` and keep freed memory for reuse, as `rlweave train` does.

    Small networks run fastest on one thread. The thread count changes rounding, so a resumed
    run needs the same one to be exact.
    """
    import torch

    torch.set_num_threads(check("threads", threads, Count))
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each large activation back to the system, and the next update
        # pays page faults to get it again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def process_restored() -> Iterator[None]:
    """The block starts on one thread of torch. Its threads and `sys.path` come back after it."""
    import torch

    threads, paths = torch.get_num_threads(), list(sys.path)
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)
        sys.path[:] = paths


def learner_rank() -> int:
    """This process's number among those that train together; 0 if it is alone."""
    dist: Any = sys.modules.get("torch.distributed")
    is_joined = dist and dist.is_available() and dist.is_initialized()
    return dist.get_rank() if is_joined else int(os.environ.get("RANK") or 0)


def learner_seed(seed: int, rank: int) -> int:
    """The first keeps the seed. The others' are unrelated to those of neighbouring runs."""
    return int(np.random.SeedSequence([seed, rank, 23]).generate_state(1)[0]) >> 1 if rank else seed
