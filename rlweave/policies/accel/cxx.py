"""Builds C++ for the processor at hand, and keeps what it has built."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno")
KERNELS = Path(__file__).with_name("kernels")


def compiler() -> str:
    """The C++ compiler that torch uses too."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


@functools.cache
def _setting(command: str) -> bytes:
    """All that a library depends on beside its source. The macros name compiler and processor."""
    listing = [command, *_FLAGS, "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(listing, capture_output=True, check=True).stdout
    return b"".join(
        [*sorted(macros.splitlines()), *map(Path.read_bytes, sorted(KERNELS.iterdir()))]
    )


@functools.lru_cache(64)
def build(source: str, *flags: str) -> Any:
    """The function `run` of this source, or `None` if the compiler cannot build it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlweave")
    try:
        key = hashlib.sha256(repr((source, flags)).encode() + _setting(compiler())).hexdigest()
        with suppress(OSError):
            return ctypes.CDLL(str(cache / f"{key}.so")).run
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, "rlweave.so")
            command = [
                compiler(),
                *_FLAGS,
                f"-I{KERNELS}",
                *flags,
                "-shared",
                "-fPIC",
                "-o",
                library,
            ]
            subprocess.run(
                [*command, "-x", "c++", "-"], input=source.encode(), capture_output=True, check=True
            )
            with suppress(OSError):  # a read-only home only costs time
                cache.mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(library, cache / f"{key}.{os.getpid()}")).replace(
                    cache / f"{key}.so"
                )
            return ctypes.CDLL(library).run
    except (OSError, subprocess.CalledProcessError):
        return None
