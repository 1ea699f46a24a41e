"""Fakes and checks for testing middleware and policies, ours and yours."""

from rlweave.testing.fakes import FakePolicy, ScriptedEnv
from rlweave.testing.running import run_middleware

__all__ = ["FakePolicy", "ScriptedEnv", "run_middleware"]
