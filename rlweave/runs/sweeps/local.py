"""Runs a sweep on this machine, without Ray: each run in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlweave.runs.sweeps.results import RETRIES, RunResult, Setting
from rlweave.runs.sweeps.run import recorded
from rlweave.runs.sweeps.space import grid
from rlweave.runs.sweeps.study import Study

Slot = Mapping[str, str]  # room for one run: the environment variables that give it its share


@dataclass
class _Job:
    study: Study
    setting: Setting
    place: int  # among the setting's seeds
    deaths: int = 0

    @property
    def folder(self) -> Path:
        return list(self.setting.folders.values())[self.place]

    def finish(self, result: RunResult) -> None:
        setting = self.setting
        setting.runs[self.place] = result
        if all(run.is_whole or run.error for run in setting.runs):
            setting.share = 1.0
            setting.conclude()
            self.study.end(setting)


def run_grids(studies: Sequence[Study], slots: Sequence[Slot]) -> None:
    """Train every combination of each study's lists. Runs that have a score are passed over."""
    waiting = _jobs(studies)
    running: dict[int, tuple[_Job, subprocess.Popen[bytes]]] = {}  # by slot
    with tempfile.TemporaryDirectory(prefix="rlweave-sweep-") as scratch:
        answers = [Path(scratch, str(k)) for k in range(len(slots))]
        try:
            while True:
                for k, slot in enumerate(slots):
                    if k not in running and (job := next(waiting, None)):
                        running[k] = job, _start(job, answers[k], slot)
                if not running:
                    return
                time.sleep(0.05)
                for k, (job, process) in list(running.items()):
                    if process.poll() is None:
                        continue
                    del running[k]
                    if result := _result(job, process, answers[k]):
                        job.finish(result)
                    else:
                        running[k] = job, _start(job, answers[k], slots[k])
        finally:
            _stop([process for _, process in running.values()])


def _jobs(studies: Sequence[Study]) -> Iterator[_Job]:
    for study in studies:
        for values in grid(study.space):
            setting = study.begin(values)
            if setting.error:  # its values clash
                setting.conclude()
                study.end(setting)
                continue
            setting.runs = [RunResult()] * len(setting.folders)
            for job in (_Job(study, setting, place) for place in range(len(setting.runs))):
                if (result := recorded(job.folder, 1)) and result.score is not None:
                    job.finish(result)
                else:
                    yield job


def _start(job: _Job, answer: Path, slot: Slot) -> subprocess.Popen[bytes]:
    (given := answer.with_suffix(".given")).write_bytes(job.study.given())
    files = job.folder.absolute(), answer, given
    # It imports from where this process does, and -P keeps the working directory out otherwise.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "rlweave.runs.sweeps.worker", *files],
        env={**os.environ, **slot, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        start_new_session=True,  # or Ctrl-C would reach it twice, and it would exit unsaved
    )


def _result(job: _Job, process: subprocess.Popen[bytes], answer: Path) -> RunResult | None:
    """`None` if the process died, and the run is to go on from its last checkpoint."""
    process.communicate()  # closes its pipe
    if answer.exists():
        result = RunResult(*json.loads(answer.read_bytes()))
        answer.unlink()
        return result
    job.deaths += 1
    error = f"its process died {job.deaths} times, at last with exit code {process.returncode}"
    return RunResult(error=error) if job.deaths > RETRIES else None


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Each finishes its iteration and saves, unless a second signal ends the wait."""
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
            process.communicate()
