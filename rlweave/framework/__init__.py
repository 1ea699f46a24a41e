"""The Task, its contexts and its combinators. Nothing here knows an algorithm."""

from typing import TYPE_CHECKING, Any

from rlweave.framework.combinators import Phase, chain, every, once, phase, phases, repeat, when
from rlweave.framework.context import Context, OfflineRLContext, OnlineRLContext, transient
from rlweave.framework.declare import Middleware, combinator, middleware
from rlweave.framework.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    EnvError,
    MissingExtraError,
    NonFiniteError,
    RlweaveError,
    RlweaveWarning,
    StateError,
    WiringError,
)
from rlweave.framework.metrics import Metrics, Summary
from rlweave.framework.options import Count, Fraction, Natural, NonNegative, Options, Positive
from rlweave.framework.process import tune_process
from rlweave.framework.schedules import Schedule, exponential, linear
from rlweave.framework.state import Record
from rlweave.framework.statistics import bootstrap_interval, interquartile_mean
from rlweave.framework.task import Task

if TYPE_CHECKING:
    from rlweave.framework.batch import Batch, as_batch, as_dict

__all__ = [
    "Batch",
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "Context",
    "Count",
    "EnvError",
    "Fraction",
    "Metrics",
    "Middleware",
    "MissingExtraError",
    "Natural",
    "NonFiniteError",
    "NonNegative",
    "OfflineRLContext",
    "OnlineRLContext",
    "Options",
    "Phase",
    "Positive",
    "Record",
    "RlweaveError",
    "RlweaveWarning",
    "Schedule",
    "StateError",
    "Summary",
    "Task",
    "WiringError",
    "as_batch",
    "as_dict",
    "bootstrap_interval",
    "chain",
    "combinator",
    "every",
    "exponential",
    "interquartile_mean",
    "linear",
    "middleware",
    "once",
    "phase",
    "phases",
    "repeat",
    "transient",
    "tune_process",
    "when",
]


def __getattr__(name: str) -> Any:
    # The Batch module loads torch, which takes seconds.
    if name in ("Batch", "as_batch", "as_dict"):
        from rlweave.framework import batch

        return getattr(batch, name)
    raise AttributeError(f"module 'rlweave.framework' has no attribute {name!r}")
