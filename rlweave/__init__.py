"""Reinforcement learning as a short list of small closures.

Names load on first use, so the command line and environment workers start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlweave.framework import (
        Batch,
        Context,
        OfflineRLContext,
        OnlineRLContext,
        RlweaveError,
        Task,
        chain,
        every,
        exponential,
        linear,
        once,
        phase,
        phases,
        repeat,
        transient,
        tune_process,
        when,
    )
    from rlweave.policies import load_policy
    from rlweave.runs import compare, open_run, plot, sweep, train

__all__ = [
    "Batch",
    "Context",
    "OfflineRLContext",
    "OnlineRLContext",
    "RlweaveError",
    "Task",
    "chain",
    "compare",
    "every",
    "exponential",
    "linear",
    "load_policy",
    "middleware",
    "once",
    "open_run",
    "phase",
    "phases",
    "plot",
    "repeat",
    "sweep",
    "train",
    "transient",
    "tune_process",
    "when",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rlweave")
    if name not in __all__:
        raise AttributeError(f"module 'rlweave' has no attribute {name!r}")
    if name == "middleware":
        return import_module("rlweave.middleware")
    home = "rlweave.policies" if name == "load_policy" else "rlweave.framework"
    home = "rlweave.runs" if name in ("compare", "open_run", "plot", "sweep", "train") else home
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return __all__
