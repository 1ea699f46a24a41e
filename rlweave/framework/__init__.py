"""The Task, its contexts and its combinators. Nothing here knows an algorithm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlweave.framework.combinators import Phase, chain, every, once, phase, phases, repeat, when
from rlweave.framework.context import Context, OfflineRLContext, OnlineRLContext, transient
from rlweave.framework.declare import Middleware, combinator, middleware
from rlweave.framework.edits import makes_no_edits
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
from rlweave.framework.limits import require_room
from rlweave.framework.metrics import Metrics, Summary
from rlweave.framework.options import (
    Count,
    Epochs,
    Fraction,
    Natural,
    NonNegative,
    Options,
    Positive,
    Range,
    Size,
    Updates,
    check,
)
from rlweave.framework.process import tune_process
from rlweave.framework.schedules import Schedule, exponential, linear
from rlweave.framework.state import Record
from rlweave.framework.statistics import bootstrap_interval, interquartile_mean
from rlweave.framework.task import Task
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves, unflatten

if TYPE_CHECKING:
    from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
    from rlweave.framework.files import read_file, write_file

__all__ = [
    "Batch",
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "Context",
    "Count",
    "EnvError",
    "Epochs",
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
    "Range",
    "Record",
    "RlweaveError",
    "RlweaveWarning",
    "Schedule",
    "Size",
    "StateError",
    "Summary",
    "Task",
    "Tree",
    "Updates",
    "WiringError",
    "as_arrays",
    "as_batch",
    "as_dict",
    "bootstrap_interval",
    "chain",
    "check",
    "combinator",
    "every",
    "exponential",
    "first_leaf",
    "interquartile_mean",
    "leaf_at",
    "linear",
    "makes_no_edits",
    "map_leaves",
    "middleware",
    "once",
    "phase",
    "phases",
    "read_file",
    "repeat",
    "require_room",
    "transient",
    "tune_process",
    "unflatten",
    "when",
    "write_file",
]


def __getattr__(name: str) -> Any:
    # These modules load torch, which takes seconds.
    if name in __all__:
        home = "files" if name.endswith("_file") else "batch"
        return getattr(import_module(f"rlweave.framework.{home}"), name)
    raise AttributeError(f"module 'rlweave.framework' has no attribute {name!r}")
