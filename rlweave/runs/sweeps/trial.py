"""One setting as a Ray Tune trial. It only waits for its runs, so it does not load torch."""

import math
import os
from pathlib import Path
from typing import Any

import ray
from ray import tune

from rlweave.framework.statistics import interquartile_mean
from rlweave.runs.sweeps.results import RETRIES, RunResult


class SettingTrial(tune.Trainable):
    """A step takes all the seeds through one stage, side by side, and reports on them together.

    So Tune stops or keeps a whole setting, while Ray places each run wherever there is room.
    """

    def setup(self, config: dict[str, Any]) -> None:
        # Nested, so that it travels as code and a worker need not import Tune.
        def run(folder: Path, share: float, working_dir: Path, given: bytes) -> RunResult:
            from rlweave.runs.sweeps.run import advance

            return advance(folder, share, working_dir, given)

        self._run = ray.remote(run)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._results = dict.fromkeys(map(Path, new_config["folders"]), RunResult())
        return True

    def step(self) -> dict[str, Any]:
        stages = self.config["stages"]
        stage = stages[self.iteration]
        share, working_dir = stage / stages[-1], Path(self.config["working_dir"])
        # "DEFAULT" leaves the trial's placement group, which holds no CPUs.
        run = self._run.options(
            **self.config["needs"], max_retries=RETRIES, scheduling_strategy="DEFAULT"
        )
        pending = {
            folder: run.remote(folder, share, working_dir, self.config["given"])
            for folder, result in self._results.items()
            if not result.is_whole
        }
        self._results |= {folder: _awaited(answer) for folder, answer in pending.items()}
        results = list(self._results.values())
        report = {"share": share, "runs": [list(result) for result in results]}
        if any(result.error for result in results):
            # Without a stage, it has no part in the bar that other settings must clear.
            return report | {"score": -math.inf, "done": True}
        score = interquartile_mean([result.score or 0.0 for result in results])
        return report | {"score": score, "stage": stage, "done": share == 1}

    def cleanup(self) -> None:
        # Tune now ends this process by a signal, whose traceback Ray would show to the user.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _awaited(answer: Any) -> RunResult:
    try:
        return ray.get(answer)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        first_line = str(cause).partition("\n")[0]
        return RunResult(error=f"{type(cause).__name__}: {first_line}")
