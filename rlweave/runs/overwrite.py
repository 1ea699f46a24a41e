"""--overwrite: the old files wait aside, and come back unless the new work saves something."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError, Task
from rlweave.framework.checkpoints import (
    NUMBERED,
    RESCUED,
    SUPERSEDED,
    list_checkpoints,
    list_parts,
    locked,
    policy_path,
)
from rlweave.middleware.checkpoint_folder import RUN_ID
from rlweave.middleware.logfiles import METRICS
from rlweave.middleware.methods.design import DESIGNS
from rlweave.middleware.sinks import WANDB_ID
from rlweave.policies.algorithms.reward_ensemble import REWARD_FILE
from rlweave.recipes.config.files import GIVEN_FILES
from rlweave.runs.folders import CONFIG, VERSIONS
from rlweave.runs.sources import RECORDS

ASIDE = ".overwritten"
_CONTENTS = (
    *(CONFIG, VERSIONS, RECORDS, METRICS, "log.txt", RUN_ID, WANDB_ID),
    *("tensorboard/events.out.tfevents.0", "policy.onnx", "policy-best.onnx"),
    f"policies/{RESCUED}.pt",
    *GIVEN_FILES.values(),
    *(REWARD_FILE, DESIGNS),  # what single recipes add
    *(f"{stem}*.{SUPERSEDED}" for stem in ("metrics", "designs", "policies/", "checkpoints/")),
    *("policies/best.pt", f"policies/{NUMBERED}", "policies/latest.pt", f"checkpoints/{NUMBERED}"),
)

Lister = Callable[[Path], list[Path]]  # a folder's files that are ours


def run_files(folder: Path) -> list[Path]:
    found = [path for pattern in _CONTENTS for path in folder.glob(pattern)]
    return [path for path in (*found, *list_parts(folder)) if path.is_file()]


def is_saved(run: Path) -> bool:
    return bool(list_checkpoints(run)) or policy_path(run, "latest").exists()


@contextmanager
def claimed(folder: Path, task: Task[Any], overwrite: bool) -> Iterator[None]:
    """Hold the folder for a new run. One that fails at once leaves nothing."""
    old = run_files(folder) or run_files(folder / ASIDE)
    if old and not overwrite:
        going_on = f"go on with it by `rlweave resume {shlex.quote(str(folder))}`, "
        raise ConfigError(
            f"{old[0].parent if ASIDE in old[0].parts else folder} already holds a run; "
            f"{going_on * (folder / CONFIG).exists()}choose another --run-dir, or add --overwrite"
        )
    if old:
        require_idle(folder)
        with set_aside(folder, run_files, is_saved):
            yield
        return
    try:
        yield
    except BaseException:
        if not is_saved(folder) and not task.ctx.iteration:
            _remove(folder, [*run_files(folder), *folder.glob(".*.lock")])
        raise


def require_idle(run: Path) -> None:
    with locked(run, "logs"), locked(run, "checkpoints"):
        pass


@contextmanager
def set_aside(folder: Path, files: Lister, has_saved: Callable[[Path], bool]) -> Iterator[None]:
    aside = folder / ASIDE
    if files(aside) and not has_saved(folder):  # an attempt was killed, and the old ones still wait
        _remove(folder, files(folder))
    else:
        _delete(aside)
        _move(folder, aside, files)
    try:
        yield
    finally:
        if files(aside) and not has_saved(folder):
            _remove(folder, files(folder))
            _move(aside, folder, files)
            print(f"nothing was saved, so {folder} is as it was", file=sys.stderr)
        _delete(aside)  # not if moving them back failed


def _delete(aside: Path) -> None:
    if aside.is_symlink():
        aside.unlink()
    shutil.rmtree(aside, ignore_errors=True)


def _move(source: Path, target: Path, files: Lister) -> None:
    paths = files(source)
    for path in paths:
        (new := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, new)  # checkpoints/ may be a link to another disk
    _remove(source, paths)


def _remove(folder: Path, paths: list[Path]) -> None:
    """With the folders that this empties."""
    for path in paths:
        path.unlink(missing_ok=True)
    for parent in sorted({p for path in paths for p in path.parents if folder in p.parents})[::-1]:
        with suppress(OSError):  # a user's own files keep it
            parent.rmdir()
