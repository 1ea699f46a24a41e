"""Training, and all that is done with a run, as functions. Each command calls one of them.

Names load on first use, so that a sweep's processes start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlweave.runs.building import describe
    from rlweave.runs.comparison.comparing import Comparison, compare
    from rlweave.runs.configuring import Draft, draft_config, make_config
    from rlweave.runs.diagnosis import Finding, diagnose, why_unjudged
    from rlweave.runs.exporting import Export
    from rlweave.runs.forks.new import write_fork
    from rlweave.runs.forks.script import script
    from rlweave.runs.plots.learning import plot
    from rlweave.runs.run import Run, open_run
    from rlweave.runs.sweeps.stages import resume_sweep
    from rlweave.runs.sweeps.starting import sweep
    from rlweave.runs.training import train

__all__ = [
    "Comparison",
    "Draft",
    "Export",
    "Finding",
    "Run",
    "compare",
    "describe",
    "diagnose",
    "draft_config",
    "make_config",
    "open_run",
    "plot",
    "resume_sweep",
    "script",
    "sweep",
    "train",
    "why_unjudged",
    "write_fork",
]
_HOMES = {
    "building": ("describe",),
    "comparison.comparing": ("Comparison", "compare"),
    "configuring": ("Draft", "draft_config", "make_config"),
    "diagnosis": ("Finding", "diagnose", "why_unjudged"),
    "exporting": ("Export",),
    "forks.new": ("write_fork",),
    "forks.script": ("script",),
    "plots.learning": ("plot",),
    "run": ("Run", "open_run"),
    "sweeps.stages": ("resume_sweep",),
    "sweeps.starting": ("sweep",),
    "training": ("train",),
}


def __getattr__(name: str) -> Any:
    for home in (home for home, names in _HOMES.items() if name in names):
        return getattr(import_module(f"rlweave.runs.{home}"), name)
    raise AttributeError(f"module 'rlweave.runs' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
