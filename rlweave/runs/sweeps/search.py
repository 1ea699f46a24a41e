"""Runs a sweep on Ray Tune: Optuna proposes settings, and ASHA stops the weak ones.

Bergstra et al. (2011), "Algorithms for Hyper-Parameter Optimization" (TPE).
Li et al. (2020), "A System for Massively Parallel Hyperparameter Tuning" (ASHA).
"""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

import optuna
import ray
from optuna.trial import TrialState
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from rlweave.runs.sweeps.results import RunResult, Setting
from rlweave.runs.sweeps.space import Choices, Space, Span, grid, size
from rlweave.runs.sweeps.trial import SettingTrial

_STAGES = [1, 2, 4]  # in quarters of the limits
_RANDOM_SETTINGS = 8  # before TPE has enough to go by


class SettingSearcher(tune.search.Searcher):
    """Optuna for Tune. Unlike Tune's own adapter, it never proposes a setting twice, and it
    tells Optuna that a stopped or failed setting is worse than any that finished.

    Args:
        count: Settings to propose. If the space has no more, they come in its order.
        begin: Given the values, makes the setting and its runs' folders.
        end: Called with each setting once it has its status.
        recall: Given a setting's number, the values that it had before an interruption, if any.
    """

    def __init__(
        self,
        space: Space,
        count: int,
        seed: int,
        begin: Callable[[dict[str, Any]], Setting],
        end: Callable[[Setting], None],
        recall: Callable[[int], dict[str, Any] | None] = lambda number: None,
    ) -> None:
        super().__init__(metric="score", mode="max")
        self.count, self._space, self._begin, self._end = count, space, begin, end
        seed %= 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_SETTINGS)
        self._random = optuna.samplers.RandomSampler(seed)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._grid = list(grid(space)) if count >= size(space) else []
        self._trials: dict[str, tuple[Any, Setting]] = {}
        self._recall = recall

    def suggest(self, trial_id: str) -> Any:
        while len(self._trials) < self.count:
            trial, values = self._next_values()
            setting = self._begin(values)
            if not setting.error:
                self._trials[trial_id] = trial, setting
                folders = [str(path.absolute()) for path in setting.folders.values()]
                earlier = {"reached": setting.reached, "stopped_at": setting.stopped_at}
                return {"folders": folders, **earlier}
            self._trials[f"refused-{setting.number}"] = trial, setting  # its values clash
            self._finish(trial, setting)
        return self.FINISHED

    def _next_values(self) -> tuple[Any, dict[str, Any]]:
        # A resumed search draws again too, so that it goes on as an unbroken one would.
        trial, values = self._new_values()
        earlier = self._recall(len(self._trials) + 1)
        if self._grid or earlier in (None, _as_json(values)):
            return trial, values
        self._study.tell(trial, state=TrialState.FAIL)  # results had come in another order
        self._study.enqueue_trial({k: _place(earlier[k], x) for k, x in self._space.items()})
        trial = self._study.ask()
        return trial, {key: _drawn(trial, key, part) for key, part in self._space.items()}

    def _new_values(self) -> tuple[Any, dict[str, Any]]:
        if self._grid:
            return self._study.ask(), self._grid[len(self._trials)]
        usual = self._study.sampler
        while True:
            trial = self._study.ask()
            values = {key: _drawn(trial, key, part) for key, part in self._space.items()}
            if all(values != setting.values for _, setting in self._trials.values()):
                self._study.sampler = usual
                return trial, values
            self._study.tell(trial, state=TrialState.FAIL)  # which samplers pass over
            self._study.sampler = self._random  # TPE would only insist

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial, setting = self._trials[trial_id]
        setting.record(result["share"], [RunResult(*run) for run in result["runs"]])
        if setting.score is not None:
            trial.report(setting.score, result["stage"])

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        trial, setting = self._trials[trial_id]
        if error or not result:
            setting.error = "Ray lost the process that led its runs"
        else:
            self.on_trial_result(trial_id, result)  # Tune passes the last one only to this method
        self._finish(trial, setting)

    def _finish(self, trial: Any, setting: Setting) -> None:
        setting.conclude()
        if setting.status == "finished":
            self._study.tell(trial, setting.score)
        else:
            self._study.tell(trial, state=TrialState.PRUNED)
        self._end(setting)

    def save(self, checkpoint_path: str) -> None:
        """Tune's own files are thrown away: the runs' folders are the record."""


def _drawn(trial: Any, key: str, part: Choices | Span) -> Any:
    if isinstance(part, Choices):  # by place, since Optuna takes no lists as values
        return part.values[trial.suggest_categorical(key, range(len(part.values)))]
    if isinstance(part.low, int):
        return trial.suggest_int(key, part.low, part.high, log=part.log)
    return trial.suggest_float(key, part.low, part.high, log=part.log)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _place(value: Any, part: Choices | Span) -> Any:
    """What Optuna has for a value."""
    return _as_json(part.values).index(value) if isinstance(part, Choices) else value


class _ResumingASHA(ASHAScheduler):
    """What was decided before an interruption stands, in whatever order the results come now."""

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(controller, trial, result)
        if result["share"] == trial.config["stopped_at"]:
            return self.STOP
        return self.CONTINUE if result["share"] < trial.config["reached"] else decision


def run_search(
    searcher: SettingSearcher,
    needs: Mapping[str, float],
    *,
    given: bytes,
    at_once: int,
    early_stopping: bool,
) -> None:
    """Train the searcher's settings on the connected cluster. Each run takes `needs` of it."""
    stages = _STAGES if early_stopping else _STAGES[-1:]
    asha = _ResumingASHA("stage", max_t=stages[-1], grace_period=stages[0], reduction_factor=2)
    # Trials stay on this machine, so that they outlive any other and can use its scratch folder.
    here = tune.PlacementGroupFactory(
        [{f"node:{ray.util.get_node_ip_address()}": 0.001}],  # which several nodes may share
        bundle_label_selector=[{"ray.io/node-id": ray.get_runtime_context().get_node_id()}],
    )
    with tempfile.TemporaryDirectory(prefix="rlweave-tune-", ignore_cleanup_errors=True) as scratch:
        tune.Tuner(
            tune.with_resources(SettingTrial, here),
            param_space={"stages": stages, "needs": dict(needs), "working_dir": os.getcwd()}
            | {"given": given},
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                search_alg=searcher,
                scheduler=asha,
                num_samples=searcher.count,
                max_concurrent_trials=at_once,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keep Tune and Optuna off the terminal, and let Ctrl-C through to the command."""
    switches = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints a banner even at verbose=0
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, switches))
        stack.enter_context(redirect_stdout(sys.stderr))  # where Ray tells of a dead worker
        for logger in map(logging.getLogger, ("optuna", "ray.tune")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
