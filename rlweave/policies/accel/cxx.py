"""Builds C++ for the processor at hand."""

import ctypes
import os
import subprocess
import sys
import tempfile
from typing import Any

_FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno")


def compiler() -> str:
    """The C++ compiler that torch uses too."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def build(source: str, *flags: str, loader: Any = ctypes.CDLL) -> Any:
    """The function `run` of this source, or `None` if the compiler cannot build it."""
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "rlweave.so")
        command = [compiler(), *_FLAGS, *flags, "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        try:
            subprocess.run(command, input=source.encode(), capture_output=True, check=True)
            return loader(library).run
        except (OSError, subprocess.CalledProcessError):
            return None
