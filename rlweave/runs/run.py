"""A run, as Python opens it."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rlweave.cluster.group import USUAL_TIMEOUT
from rlweave.framework import ConfigError
from rlweave.framework.origins import SWEEP
from rlweave.framework.process import process_restored
from rlweave.middleware.logfiles import logged_rows
from rlweave.runs import demos, exporting, resuming, scoring
from rlweave.runs.diagnosis import Finding, diagnose
from rlweave.runs.folders import CONFIG, Folder, PathLike, home_of
from rlweave.runs.saved_policy import policy_and_design


class Run(Folder):
    """What `train` and `open_run` return. It stands for its `path` wherever a path is taken."""

    evaluate = scoring.evaluate
    export = exporting.export
    demos = demos.demos

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def policy(self) -> Any:
        """The latest policy, ready to `act`. With several agents it is a `Team`."""
        with process_restored():
            return policy_and_design(self)[0]

    @cached_property
    def best_policy(self) -> Any:
        """The policy of the best evaluation."""
        with process_restored():
            return policy_and_design(self, best=True)[0]

    def resume(
        self,
        *,
        max_env_steps: int | None = None,
        max_train_iters: int | None = None,
        quiet: bool = False,
        learner_timeout: float = USUAL_TIMEOUT,
    ) -> Self:
        """Go on from the last whole checkpoint, exactly as the run would have gone.

        Args:
            max_env_steps: A new total of transitions. A new limit replaces the old ones and the
                stop value.
            max_train_iters: A new total of updates.
            quiet: Show no progress and no findings. Warnings still appear.
            learner_timeout: Under torchrun, seconds that a learner waits for another, as during
                an evaluation.
        """
        if (self.path / SWEEP).is_file():
            raise ConfigError(f"{self.path} is a sweep; go on with rlweave.runs.resume_sweep")
        for name in ("policy", "best_policy"):
            vars(self).pop(name, None)
        limits = {"max_env_steps": max_env_steps, "max_train_iters": max_train_iters}
        resuming.resume(self, limits, learner_timeout, quiet=quiet)
        return self

    def metrics(self) -> Any:
        """The log, as a pandas DataFrame. A metric is NaN in the rows that do not have it."""
        import pandas

        return pandas.DataFrame(logged_rows(home_of(self.path))).apply(pandas.to_numeric)

    def diagnose(self) -> list[Finding]:
        """What looks wrong in the log, with the likely cause and what to try."""
        return diagnose(self.path)

    def plot(self, **options: Any) -> Any:
        """Its learning curve, as a matplotlib figure. `options` are those of `rlweave.plot`."""
        from rlweave.runs.plots.learning import plot  # matplotlib takes a while to load

        return plot(self, **options)


def open_run(
    path: PathLike,
    *,
    env: Any = None,
    edit: Any = None,
    opponent: Any = None,
    teacher: Any = None,
    trust_code: bool = False,
) -> Run:
    """Open a run that `train`, the command line or a pipeline's checkpointer has saved.

    Args:
        path: The run's folder, or one policy's file.
        env: The class or function that it was trained on, if that cannot be imported. For a run
            without a config.toml, any environment.
        edit: The `edit` that it was trained with, if that cannot be imported.
        opponent: Likewise, its opponent.
        teacher: Likewise, its teacher.
        trust_code: Run whatever code the run names.
    """
    if not (path := Path(path)).exists():
        raise ConfigError(f"there is no {path}; give a run's folder")
    code = {"env": env, "edit": edit, "opponent": opponent, "teacher": teacher}
    given = {name: each for name, each in code.items() if each is not None}
    run = Run(path, trust_code, given)
    if given and (home_of(path) / CONFIG).is_file():
        _ = run.config  # it checks them
    return run
