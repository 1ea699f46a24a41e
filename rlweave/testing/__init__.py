"""Fakes and checks for testing middleware and policies, ours and yours."""

from rlweave.testing.check_declarations import check_middleware, run_middleware
from rlweave.testing.check_learning import check_policy
from rlweave.testing.fakes import FakePolicy, ScriptedEnv
from rlweave.testing.probes import (
    PROBES,
    BestAction,
    ConstantReward,
    Discount,
    Memory,
    ObservedAction,
    ObservedValue,
    Probe,
    TimeLimit,
)
from rlweave.testing.reports import CheckError, PolicyReport, ProbeResult
from rlweave.testing.worlds import (
    WORLD_PROBES,
    Credit,
    Joining,
    Leaving,
    ProbeWorld,
    ScriptedWorld,
    Truncation,
)

__all__ = [
    "PROBES",
    "WORLD_PROBES",
    "BestAction",
    "CheckError",
    "ConstantReward",
    "Credit",
    "Discount",
    "FakePolicy",
    "Joining",
    "Leaving",
    "Memory",
    "ObservedAction",
    "ObservedValue",
    "PolicyReport",
    "Probe",
    "ProbeResult",
    "ProbeWorld",
    "ScriptedEnv",
    "ScriptedWorld",
    "TimeLimit",
    "Truncation",
    "check_middleware",
    "check_policy",
    "run_middleware",
]
