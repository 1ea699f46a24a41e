"""What can be done with a run's folder."""

from rlweave.runs.diagnosis import Finding, diagnose

__all__ = ["Finding", "diagnose"]
