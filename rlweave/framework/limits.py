"""How much memory this process may use, and the refusal of sizes that cannot fit in it."""

import os
import resource
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any

from rlweave.framework.errors import ConfigError

_ALWAYS_FITS = 1 << 24  # less than Python itself takes, so hot paths need not read any file


def require_room(
    nbytes: float, what: str, settings: Mapping[str, Any] | str, device: Any = None
) -> None:
    """Refuse `what` if its `nbytes` exceed the memory that this process may use, or a GPU's.

    `settings` are what decides its size: names with their values, or words. Call this before
    allocating, with a product of Python's integers, which cannot overflow.
    """
    if nbytes <= _ALWAYS_FITS:
        return
    if device is not None and device.type == "cuda":
        import torch

        limit, source = torch.cuda.get_device_properties(device).total_memory, f"that of {device}"
    else:
        limit, source = memory_limit()
    if nbytes > limit:
        if not isinstance(settings, str):
            settings = " or ".join(f"{name} (now {value})" for name, value in settings.items())
        raise ConfigError(
            f"{what} needs at least {_size(nbytes)} of memory, but {source} is {_size(limit)};"
            f" lower {settings}"
        )


def memory_limit(root: Path = Path("/")) -> tuple[int, str]:
    """The least of the limits on this process's memory: its bytes, and its name."""
    limits = [(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine's limit")]
    limits += [(limit, "this container's limit") for limit in _cgroup_limits(root)]
    for kind, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append((soft, f"this process's limit (ulimit {flag})"))
    return min(limits)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """A group is bound by its ancestors too. In a container, its own group is the mount's root."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"  # version 2
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if (limit := _text(mount / folder / name).strip()).isdigit():  # else "max"
                yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # no such group, or no cgroups on this system
        return ""


def _size(nbytes: float) -> str:
    gb = Decimal(int(nbytes)) / 10**9  # a float could not hold every absurd size
    return f"{gb:,.1f} GB" if gb < 10**9 else f"{gb:.1e} GB"
