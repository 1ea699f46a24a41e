"""Reads runs' logs, groups the runs of one config, and averages their curves."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlweave.framework import CheckpointError, ConfigError, RlweaveWarning
from rlweave.framework.statistics import has_enough_runs, interval, mean_over_tasks
from rlweave.framework.tree import flatten
from rlweave.middleware.logfiles import METRICS
from rlweave.middleware.methods.design import DESIGNS
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RECIPES, load_config
from rlweave.recipes.config.toml import plain_floats, read_toml
from rlweave.runs import sources
from rlweave.runs.folders import CONFIG, learners_of
from rlweave.runs.overwrite import ASIDE

# Settings that change where a run runs or what it reports, but not how it learns. Its length does
# change that, since the schedules follow it.
_INCIDENTAL = (
    *("seed", "stop_value", "stop_success", "info_keys"),
    *("env_workers", "env_timeout", "env_restart", "compile", "device", "threads"),
    *("eval_env_steps", "eval_episodes", "eval_envs", "log_env_steps", "wandb_project"),
    *("checkpoint_env_steps", "keep_checkpoints", "snapshots"),
    *("eval_train_iters", "log_train_iters", "checkpoint_train_iters"),
    *("ray_address", "worker_cpus", "worker_timeout", "remote_eval"),
)
_SEED_IN_A_NAME = re.compile(r"(^|[-_ /\\])seed[-_= ]?\d+", re.IGNORECASE)
_MOST_POINTS, _RESAMPLES, _MOST_DEPTH = 1_000, 2_000, 8
_UNITS = {"env_step": "steps", "train_iter": "updates"}

Curve = tuple[np.ndarray, np.ndarray]


class LoggedRun(NamedTuple):
    folder: Path
    rows: list[dict[str, Any]]
    settings: dict[str, Any]  # those that shape learning; none for a hand-built run
    seed: int | None = None
    shortfall: str | None = None  # how far it has come, if it has not finished
    name: str | None = None  # of its group, if the user has given one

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
                    "others; fix or delete it"
                )
        return records


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray  # the ends of the mean's 95% confidence interval; NaN with too few runs
    high: np.ndarray
    runs: np.ndarray  # how many reach each x


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and bool(np.isfinite(float(value)))


def find_runs(paths: Sequence[Path]) -> list[LoggedRun]:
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
    return [*map(_run, folders.values())]


def named_runs(dirs: Sequence[Any]) -> dict[str | None, list[LoggedRun]]:
    """Each run once, under the name that `NAME=DIR` or `{name: dirs}` gives it, or else `None`."""
    named: dict[str | None, list[Path]] = {}
    for name, folder in named_folders(dirs):
        named.setdefault(name, []).append(Path(folder).expanduser())
    found: dict[str | None, list[LoggedRun]] = {}
    taken: set[Path] = set()
    for name in sorted(named, key=lambda name: name is None):
        found[name] = [run for run in find_runs(named[name]) if run.folder.resolve() not in taken]
        taken |= {run.folder.resolve() for run in found[name]}
    return found


def named_folders(dirs: Sequence[Any], name: str | None = None) -> Iterator[tuple[Any, Any]]:
    for each in dirs:
        if isinstance(each, Mapping):
            yield from (x for key, own in each.items() for x in named_folders([own], str(key)))
        elif isinstance(each, list | tuple):
            yield from named_folders(each, name)
        elif name is None and isinstance(each, str) and not Path(each).exists():
            own, _, folder = each.rpartition("=")
            while "=" in own and not Path(folder).exists():  # either may hold a "="
                own, _, more = own.rpartition("=")
                folder = f"{more}={folder}"
            yield own.strip() or None, folder
        else:
            yield name, each


def _run(folder: Path) -> LoggedRun:
    rows, values = _rows(folder / METRICS), _stored_values(folder)
    return LoggedRun(
        folder, rows, _settings(folder, values), values.get("seed"), shortfall(folder, values)
    )


def shortfall(folder: Path, settings: Mapping[str, Any]) -> str | None:
    """How far its latest policy has come, if that is short of its limit, and it has not stopped."""
    limits: dict[str, Any] = {x: settings.get(f"max_{x}s") for x in _UNITS}
    if not (limits := {x: limit for x, limit in limits.items() if _is_number(limit)}):
        return None
    try:
        saved = read_snapshot(folder)
    except CheckpointError:
        return "no policy is saved"
    has_goal = any(_is_number(settings.get(x)) for x in ("stop_value", "stop_success"))
    done = {x: saved.get(x) or 0 for x in limits}
    if saved.get("has_stopped", has_goal) or any(done[x] >= limits[x] for x in limits):
        return None
    return " and ".join(f"{done[x]:,} of {limit:,} {_UNITS[x]}" for x, limit in limits.items())


def distinct(runs: Sequence[LoggedRun], notes: list[str]) -> list[LoggedRun]:
    """One config with one seed is one run, however often it was trained or copied."""
    kept: dict[Any, LoggedRun] = {}
    for run in sorted(runs, key=lambda run: (not run.shortfall, len(run.rows))):
        # A hand-built run's seed is not known for sure.
        kept[(repr(run.settings), run.seed) if run.settings else run.folder] = run
    folders = {run.folder for run in kept.values()}
    if repeats := [str(run.folder) for run in runs if run.folder not in folders]:
        notes.append(
            f"left out, as they repeat another run's config and seed: {', '.join(repeats)}"
        )
    return sorted((run for run in runs if run.folder in folders), key=lambda run: run.seed or 0)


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
            raise ConfigError(f"line {number} of {path} is not a JSON object; fix or delete it")
    return rows


def _stored_values(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        return {}
    try:
        return _values(folder / CONFIG)
    except ConfigError as error:
        warnings.warn(f"{error}. The run is named by its folder", RlweaveWarning, stacklevel=2)
        return {}


def _settings(folder: Path, values: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    if not values:
        return {}
    flat = {".".join(map(str, path)): value for path, value in flatten(values).items()}
    flat["learners"] = learners_of(folder)
    flat |= {name: flat.pop(name) for name in ("max_env_steps", "max_train_iters") if name in flat}
    for name in (
        x for x in ("init_from", "dataset", "teacher", "opponent") if isinstance(flat.get(x), str)
    ):
        flat[name] = _origin(Path(flat[name]), depth)
    return {k: v for k, v in flat.items() if k not in _INCIDENTAL} | sources.checksum(folder)


def _origin(path: Path, depth: int) -> str:
    """What a run starts from, as one name for all the seeds of the experiment that made it."""
    source = next((x for x in (path, *path.parents[:2]) if (x / CONFIG).is_file()), None)
    with suppress(ConfigError):
        if source is not None and depth < _MOST_DEPTH:
            settings = _settings(source, _values(source / CONFIG), depth + 1)
            digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:6]
            return str(f"{settings['recipe']}-{digest}" / path.relative_to(source))
    return _SEED_IN_A_NAME.sub("", str(path))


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


def by_environment(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Returns of different environments share no scale. Hand-built runs join a sole one."""
    names = {run.settings["env"] for run in runs if run.settings}
    unknown = next(iter(names)) if len(names) == 1 else ""
    panels: dict[str, list[LoggedRun]] = {}
    for run in runs:
        panels.setdefault(run.settings.get("env", unknown), []).append(run)
    return panels


def grouped(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """The runs by label: the recipe and the settings that differ, or else the folder's name."""
    stems = {run.folder: _SEED_IN_A_NAME.sub("", os.path.abspath(run.folder)) for run in runs}
    parents = [os.path.dirname(stems[run.folder]) for run in runs if not run.settings]
    root, by_recipe = os.path.commonpath(parents or ["/"]), dict[str, list[dict[str, Any]]]()
    unnamed = [run.settings for run in runs if run.settings and run.name is None]
    for settings in unnamed:
        by_recipe.setdefault(settings["recipe"], []).append(settings)
    everyones = _differing(unnamed)
    of_task = {key for key in everyones if key.partition(".")[0] in ("env_kwargs", "wrappers")}
    differing = {recipe: _differing(peers) | of_task for recipe, peers in by_recipe.items()}
    groups: dict[str, list[LoggedRun]] = {}
    for run in runs:
        if run.name is not None:
            label = run.name
        elif run.settings:
            label = _label(run.settings, differing[run.settings["recipe"]])
        else:
            label = os.path.relpath(stems[run.folder], root)
            label += "/" * (label in by_recipe)
        groups.setdefault(label, []).append(run)
    return groups


def _differing(peers: list[dict[str, Any]]) -> set[str]:
    keys = set().union(*peers)
    return {key for key in keys if any(x.get(key, ...) != peers[0].get(key, ...) for x in peers)}


def _label(settings: dict[str, Any], differing: set[str]) -> str:
    shown = [
        f"{k.removeprefix('policy.')}={_shown(x)}" for k, x in settings.items() if k in differing
    ]
    return ", ".join([settings["recipe"], *shown])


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
    present, ends = np.isfinite(values), np.full((2, len(x)), np.nan)
    for runs in np.unique(present.T, axis=0):
        places = (runs == present.T).all(1)
        known = [values[runs][:, places].T]
        if has_enough_runs(known):
            ends[:, places] = interval(mean_over_tasks, known, resamples=_RESAMPLES)
    return Band(x, np.nanmean(values, 0), ends[0], ends[1], present.sum(0))
