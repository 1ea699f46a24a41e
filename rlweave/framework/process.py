"""Process-wide settings. Importing rlweave changes none of them."""

import ctypes
import platform

from rlweave.framework.options import Count, check

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process(*, threads: int = 1) -> None:
    """Set torch's thread count and keep freed memory for reuse, as `rlweave train` does.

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
