"""What a worker does for a sweep: take one run some of its way, and score it."""

import io
import json
import math
import os
import pickle
import sys
import traceback
import warnings
from contextlib import ExitStack, chdir, redirect_stderr, suppress
from pathlib import Path

from rlweave.framework import (
    CheckpointError,
    NonFiniteError,
    OnlineRLContext,
    RlweaveWarning,
    tune_process,
)
from rlweave.framework.checkpoints import locked
from rlweave.framework.errors import SIGNAL_CODES, ConfigError
from rlweave.middleware import evaluator
from rlweave.recipes import RecipeConfig
from rlweave.runs import building, folders, sources
from rlweave.runs.folders import Folder
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.scoring import with_design
from rlweave.runs.sweeps.plan import read_json, write_json
from rlweave.runs.sweeps.results import ERROR, SCORES, RunResult

# A worker whose node Ray has given up for dead trains on until it notices, and holds the folder.
_LOCK_SECONDS = 120.0


def advance(
    folder: Path, share: float, working_dir: Path | None = None, given: bytes = b""
) -> RunResult:
    """Go on with the run in `folder` to this share of its limits. A failure is a result too.

    `given` is `Study.given`, from the process that started this one. It is never from a folder.
    """
    tune_process()
    with ExitStack() as stack:
        # As on the command line: for `--env module:Id`, and for relative paths in the config.
        if working_dir and working_dir.is_dir():
            stack.enter_context(chdir(working_dir))
            sys.path += {os.getcwd()} - {*sys.path}
        stack.enter_context(redirect_stderr(io.StringIO()))  # progress is in log.txt
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        try:
            # The sweep has just written the config, or else has checked it.
            result = _train(Folder(folder, True, pickle.loads(given) if given else {}), share)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code in SIGNAL_CODES:
                raise  # the run has been saved, and goes on in another process
            with suppress(OSError):
                (folder / ERROR).write_text(traceback.format_exc(), encoding="utf-8")
            result = RunResult(error=f"{type(error).__name__}: {error}")
    ours = {str(each.message) for each in caught if issubclass(each.category, RlweaveWarning)}
    return result._replace(warnings=tuple(sorted(ours)))


def _train(run: Folder, share: float) -> RunResult:
    if not ((folder := run.path) / folders.CONFIG).is_file():
        raise CheckpointError(
            f"a machine of the cluster cannot see {folder}; give a --run-dir on a file system "
            "that all of them mount at the same path"
        )
    config = run.config
    limits = _limits(config, share)

    def record(result: RunResult) -> RunResult:
        stage = {"share": share, "score": result.score, "is_whole": result.is_whole}
        write_json(folder / SCORES, read_json(folder / SCORES) | {json.dumps(limits): stage})
        return result

    with locked(folder, "run", patience=_LOCK_SECONDS):
        if (result := recorded(folder, share)) and result.score is not None:
            return result
        (folder / ERROR).unlink(missing_ok=True)  # of an earlier attempt
        # Recorded before it is scored: a run that has stopped itself must not be taken further.
        result = result or record(RunResult(is_whole=_run(config, folder, limits) or share == 1))
        return record(result._replace(score=_score(config, run)))


def _limits(config: RecipeConfig, share: float) -> dict[str, int | None]:
    return {name: n and math.ceil(n * share) for name, n in config.limits().items()}


def recorded(folder: Path, share: float) -> RunResult | None:
    """The run's result at this share of its present limits, if it has trained so far before."""
    if not (stages := read_json(folder / SCORES)):
        return None
    stage = stages.get(json.dumps(_limits(folders.stored_config(folder, trust_code=True), share)))
    return RunResult(stage["score"], stage["is_whole"]) if stage else None


def _run(config: RecipeConfig, folder: Path, limits: dict[str, int | None]) -> bool:
    """Whether it has stopped itself."""
    with building.build_task(config, folder) as task:
        folders.save_versions(folder)
        sources.warn_if_changed(folder)
        sources.record(config, folder)
        ctx = task.resume(folder, missing_ok=True).ctx
        has_won = building.has_reached_its_goal(config, ctx, folder)
        task.run(**limits, max_iterations=ctx.iteration if has_won else None)
    if limits == config.limits() and not ctx.train_iter:
        raise ConfigError(building.untrained(config))
    return has_won or ctx.is_stopping


def _score(config: RecipeConfig, run: Folder) -> float:
    """The latest policy on the run's own evaluation episodes, so `rlweave eval` has new ones."""
    ctx, (policy, design) = OnlineRLContext(), policy_and_design(run)
    with with_design(config, design).make_eval_env() as env:
        evaluator(policy, env, episodes=config.eval_episodes, opponent=config.rival())(ctx)
    if ctx.eval_value is None or not math.isfinite(ctx.eval_value):
        raise NonFiniteError(f"its mean return is {ctx.eval_value}; check the rewards")
    return ctx.eval_value
