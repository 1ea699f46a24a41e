"""What the checks find, and the error that they raise."""

from dataclasses import dataclass
from typing import Literal

from rlweave.framework import RlweaveError


@dataclass(frozen=True)
class ProbeResult:
    probe: str  # its class's name
    actions: str  # "discrete" or "box"
    status: Literal["passed", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class PolicyReport:
    """One result for each probe and kind of action. Print it for a table."""

    results: tuple[ProbeResult, ...]

    @property
    def passed(self) -> list[ProbeResult]:
        return [result for result in self.results if result.status == "passed"]

    @property
    def failed(self) -> list[ProbeResult]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def skipped(self) -> list[ProbeResult]:
        return [result for result in self.results if result.status == "skipped"]

    def __str__(self) -> str:
        width = max((len(result.probe) for result in self.results), default=0)
        return "\n".join(
            f"{r.status:7}  {r.actions:8}  {r.probe:{width}}  {r.detail}" for r in self.results
        )


class CheckError(RlweaveError, AssertionError):
    """A policy or a middleware failed its check. For a policy, `report` has every result."""

    def __init__(self, message: str, report: PolicyReport | None = None) -> None:
        super().__init__(message)
        self.report = report
