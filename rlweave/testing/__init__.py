"""Fakes and checks for testing middleware and policies, ours and yours."""

from rlweave.testing.check_declarations import check_middleware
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
from rlweave.testing.running import run_middleware

__all__ = [
    "PROBES",
    "BestAction",
    "CheckError",
    "ConstantReward",
    "Discount",
    "FakePolicy",
    "Memory",
    "ObservedAction",
    "ObservedValue",
    "PolicyReport",
    "Probe",
    "ProbeResult",
    "ScriptedEnv",
    "TimeLimit",
    "check_middleware",
    "check_policy",
    "run_middleware",
]
