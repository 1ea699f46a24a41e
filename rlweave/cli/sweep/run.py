"""What a worker does for a sweep: take one run some of its way, and score it."""

import io
import json
import math
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, chdir, redirect_stderr, suppress
from pathlib import Path

from rlweave.cli import runs, sources
from rlweave.cli.evaluate import with_design
from rlweave.cli.saved_policy import policy_and_design
from rlweave.cli.sweep.plan import read_json, write_json
from rlweave.cli.sweep.results import ERROR, SCORES, RunResult
from rlweave.framework import CheckpointError, NonFiniteError, OnlineRLContext, RlweaveWarning
from rlweave.framework.checkpoints import locked
from rlweave.framework.errors import SIGNAL_CODES, ConfigError
from rlweave.middleware import evaluator
from rlweave.recipes import RecipeConfig

# A worker whose node Ray has given up for dead trains on until it notices, and holds the folder.
_LOCK_SECONDS = 120.0


def advance(folder: Path, share: float, working_dir: Path | None = None) -> RunResult:
    """Go on with the run in `folder` to this share of its limits. A failure is a result too."""
    with ExitStack() as stack:
        # As on the command line: for `--env module:Id`, and for relative paths in the config.
        if working_dir and working_dir.is_dir():
            stack.enter_context(chdir(working_dir))
            sys.path += {os.getcwd()} - {*sys.path}
        stack.enter_context(redirect_stderr(io.StringIO()))  # progress is in log.txt
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        try:
            result = _train(folder, share)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code in SIGNAL_CODES:
                raise  # the run has been saved, and goes on in another process
            with suppress(OSError):
                (folder / ERROR).write_text(traceback.format_exc(), encoding="utf-8")
            result = RunResult(error=f"{type(error).__name__}: {error}")
    ours = {str(each.message) for each in caught if issubclass(each.category, RlweaveWarning)}
    return result._replace(warnings=tuple(sorted(ours)))


def _train(folder: Path, share: float) -> RunResult:
    if not (folder / runs.CONFIG).is_file():
        raise CheckpointError(
            f"a machine of the cluster cannot see {folder}; give a --run-dir on a file system "
            "that all of them mount at the same path"
        )
    config = runs.stored_config(folder, trust_code=True)  # the sweep has just written it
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
        return record(result._replace(score=_score(config, folder)))


def _limits(config: RecipeConfig, share: float) -> dict[str, int | None]:
    return {name: n and math.ceil(n * share) for name, n in config.limits().items()}


def recorded(folder: Path, share: float) -> RunResult | None:
    """The run's result at this share of its present limits, if it has trained so far before."""
    if not (stages := read_json(folder / SCORES)):
        return None
    stage = stages.get(json.dumps(_limits(runs.stored_config(folder, trust_code=True), share)))
    return RunResult(stage["score"], stage["is_whole"]) if stage else None


def _run(config: RecipeConfig, folder: Path, limits: dict[str, int | None]) -> bool:
    """Whether it has stopped itself."""
    with runs.build_task(config, folder) as task:
        runs.save_versions(folder)
        sources.warn_if_changed(folder)
        sources.record(config, folder)
        ctx = task.resume(folder, missing_ok=True).ctx
        has_won = runs.has_reached_its_goal(config, ctx, folder)
        task.run(**limits, max_iterations=ctx.iteration if has_won else None)
    if limits == config.limits() and not ctx.train_iter:
        raise ConfigError(runs.untrained(config))
    return has_won or ctx.is_stopping


def _score(config: RecipeConfig, folder: Path) -> float:
    """The latest policy on the run's own evaluation episodes, so `rlweave eval` has new ones."""
    ctx, (policy, design) = OnlineRLContext(), policy_and_design(folder, trust_code=True)
    with with_design(config, design).make_eval_env() as env:
        evaluator(policy, env, episodes=config.eval_episodes)(ctx)
    if ctx.eval_value is None or not math.isfinite(ctx.eval_value):
        raise NonFiniteError(f"its mean return is {ctx.eval_value}; check the rewards")
    return ctx.eval_value
