"""Reads runs' logs, groups the runs of one config, and averages their curves."""

import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlweave.cli import sources
from rlweave.cli.overwrite import ASIDE
from rlweave.cli.runs import CONFIG, learners_of
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.statistics import interval, mean_over_tasks
from rlweave.framework.tree import flatten
from rlweave.middleware.design import DESIGNS
from rlweave.middleware.logfiles import METRICS
from rlweave.recipes import RECIPES, load_config
from rlweave.recipes.toml_files import plain_floats, read_toml

# Settings that change how long a run is, where it runs or what it reports, but not how it learns.
_INCIDENTAL = (
    *("seed", "max_env_steps", "max_train_iters", "stop_value", "stop_success"),
    *("env_workers", "env_timeout", "env_restart", "compile", "device", "threads"),
    *("eval_env_steps", "eval_episodes", "eval_envs", "log_env_steps", "wandb_project"),
    *("checkpoint_env_steps", "keep_checkpoints", "snapshots"),
    *("eval_train_iters", "log_train_iters", "checkpoint_train_iters"),
    *("ray_address", "worker_cpus", "worker_timeout", "remote_eval"),
)
_SEED_IN_A_NAME = re.compile(r"(^|[-_ /\\])seed[-_= ]?\d+", re.IGNORECASE)
_MOST_POINTS, _RESAMPLES = 1_000, 2_000

Curve = tuple[np.ndarray, np.ndarray]


class Run(NamedTuple):
    folder: Path
    rows: list[dict[str, Any]]
    settings: dict[str, Any]  # those that shape learning; none for a hand-built run

    def curve(self, x: str, y: str) -> Curve:
        """The rows that have both numbers, in order of `x`. Of two at one `x`, the later counts."""
        # A remote evaluation arrives late, and says which moment's weights it scored.
        own = f"eval/{x}" if y.startswith("eval/") else x
        pairs = ((row.get(own, row.get(x)), row.get(y)) for row in self.rows)
        points = {at: value for at, value in pairs if _is_number(at) and _is_number(value)}
        xs, ys = np.array(sorted(points.items()), float).reshape(-1, 2).T
        return xs, ys

    def designs(self) -> list[dict[str, Any]]:
        """The record of each design that it has finished, if it is a run that changes designs."""
        path = self.folder / DESIGNS
        records = [row for row in _rows(path) if row] if path.is_file() else []
        for number, record in enumerate(records, 1):
            design = record["design"] if isinstance(record.get("design"), list) else []
            is_whole = design and len(design) == len(records[0]["design"])
            if not (is_whole and all(map(_is_number, [*design, record.get("return")]))):
                raise ConfigError(
                    f"record {number} of {path} needs a return, and a design as long as the "
                    "others; mend or delete it"
                )
        return records


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray  # the ends of the mean's 95% confidence interval
    high: np.ndarray
    runs: np.ndarray  # how many reach each x


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and bool(np.isfinite(float(value)))


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """The runs in and under these folders, each once. Files that a glob caught are passed over."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [path] if path.name == METRICS and path.is_file() else sorted(path.rglob(METRICS))
        if not path.exists():
            raise ConfigError(f"there is no folder {path}; give a run's folder, or its parent")
        current = [file for file in found if ASIDE not in file.relative_to(path).parts]
        folders |= {file.parent.resolve(): file.parent for file in current}
    if not folders:
        names = ", ".join(map(str, paths))
        raise ConfigError(f"there is no {METRICS} in {names}; give a run's folder, or its parent")
    return [Run(folder, _rows(folder / METRICS), _settings(folder)) for folder in folders.values()]


def _rows(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().rstrip().splitlines()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line.strip() or "{}")
        except ValueError:
            row = None
        if isinstance(row, dict):
            rows.append(row)
        elif number < len(lines):  # the last one may be being written
            raise ConfigError(f"line {number} of {path} is not a JSON object; mend or delete it")
    return rows


def _settings(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        return {}
    try:
        values = _values(folder / CONFIG)
    except ConfigError as error:
        warnings.warn(f"{error}. The run is named by its folder", RlweaveWarning, stacklevel=2)
        return {}
    flat = {".".join(path): value for path, value in flatten(values).items()}
    flat["learners"] = learners_of(folder)
    return {k: v for k, v in flat.items() if k not in _INCIDENTAL} | sources.checksum(folder)


def _values(file: Path) -> dict[str, Any]:
    """Plotting imports no recipe. One that is at hand adds the settings that are newer than it."""
    try:
        values = plain_floats(read_toml(file))
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error
    name, env = values.get("recipe"), values.get("env")
    if not isinstance(name, str):
        raise ConfigError(f"{file}: it names no recipe")
    if name in RECIPES:
        return {"recipe": name, **load_config(file).to_dict()}
    if not isinstance(env, str):
        raise ConfigError(f"{file}: it names no environment")
    return {key: value for key, value in values.items() if key != "format"}


def by_environment(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Returns of different environments share no scale. Hand-built runs join a sole one."""
    names = {run.settings["env"] for run in runs if run.settings}
    unknown = next(iter(names)) if len(names) == 1 else ""
    panels: dict[str, list[Run]] = {}
    for run in runs:
        panels.setdefault(run.settings.get("env", unknown), []).append(run)
    return panels


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The runs by label: the recipe and the settings that differ, or else the folder's name."""
    stems = {run.folder: _SEED_IN_A_NAME.sub("", os.path.abspath(run.folder)) for run in runs}
    parents = [os.path.dirname(stems[run.folder]) for run in runs if not run.settings]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.settings:
            label = _label(run.settings, [other.settings for other in runs])
        else:
            label = os.path.relpath(stems[run.folder], os.path.commonpath(parents))
            label += "/" * any(label == other.settings.get("recipe") for other in runs)
        groups.setdefault(label, []).append(run)
    return groups


def _label(settings: dict[str, Any], everyones: list[dict[str, Any]]) -> str:
    peers = [other for other in everyones if other.get("recipe") == settings["recipe"]]
    differing = [
        f"{key.removeprefix('policy.')}={_shown(value)}"
        for key, value in settings.items()
        if any(key not in peer or peer[key] != value for peer in peers)
    ]
    return ", ".join([settings["recipe"], *differing])


def _shown(value: Any) -> str:
    return f"[{','.join(map(_shown, value))}]" if isinstance(value, list | tuple) else str(value)


def smoothed(curve: Curve, width: float) -> Curve:
    """The mean over a centred window. It narrows near the start, where curves rise fastest."""
    x, y = curve
    reach = np.minimum(width / 2, x - x[0])
    first, last = np.searchsorted(x, x - reach, "left"), np.searchsorted(x, x + reach, "right")
    sums = np.concatenate([[0.0], y.cumsum()])
    return x, (sums[last] - sums[first]) / (last - first)


def band(curves: Sequence[Curve]) -> Band:
    """The mean across runs, with its bootstrap interval. No curve is extended."""
    x = np.unique(np.concatenate([xs for xs, _ in curves]))
    x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).round().astype(int)]
    values = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves])
    present, ends = np.isfinite(values), np.empty((2, len(x)))
    for runs in np.unique(present.T, axis=0):
        places = (runs == present.T).all(1)
        known = [values[runs][:, places].T]
        is_one = runs.sum() == 1
        ends[:, places] = (
            known[0].T if is_one else interval(mean_over_tasks, known, resamples=_RESAMPLES)
        )
    return Band(x, np.nanmean(values, 0), ends[0], ends[1], present.sum(0))
