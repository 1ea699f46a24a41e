"""Finds the runs to compare, sorts them into groups and tasks, and scores their policies."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlweave.framework import ConfigError, NonFiniteError, OnlineRLContext
from rlweave.framework.checkpoints import policy_path
from rlweave.framework.given import is_only_a_name
from rlweave.middleware import evaluator
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.policies.core.loading import read_snapshot
from rlweave.recipes import RecipeConfig
from rlweave.runs import folders, sources
from rlweave.runs.folders import Folder
from rlweave.runs.plots.curves import (
    LoggedRun,
    by_environment,
    distinct,
    grouped,
    named_folders,
    named_runs,
)
from rlweave.runs.saved_policy import policy_and_design
from rlweave.runs.scoring import scoring_env, with_design

_UNITS = {"env_step": "steps", "train_iter": "updates"}


class Playing(NamedTuple):
    episodes: int
    seed: int
    env: Any  # for runs that have no config
    trust_code: bool
    opponent: Any = None


class Entry(NamedTuple):
    run: LoggedRun
    config: RecipeConfig
    seed: int
    budget: int  # what its final policy has trained for
    unit: str
    score: float = math.nan
    changed_code: str | None = (
        None  # what to say, if it is not scored by the code that it learned with
    )
    opened: Any = None  # its `Folder`


Groups = dict[str, dict[str, list[Entry]]]  # by name, then by task


def gather(dirs: Sequence[Any], playing: Playing) -> tuple[Groups, list[str]]:
    """The groups, on the tasks that all of them have, and notes on what is left out."""
    notes: list[str] = []
    groups: Groups = {}
    opened = opened_folders(dirs)
    for given, found in named_runs(dirs).items():
        saved = {x.folder for x in found if policy_path(x.folder, "latest").is_file()}
        if unsaved := [x for x in found if x.folder not in saved]:
            notes.append(
                "left out, as they have saved no policy; if they failed, the rest flatter their "
                f"group: {_folders(unsaved)}"
            )
        entries = {
            run.folder: entry_of(run, playing, opened) for run in found if run.folder in saved
        }
        for label, members in _labelled([entry.run for entry in entries.values()], given, notes):
            task = entries[members[0].folder].config.env
            if task in groups.setdefault(label, {}):
                raise ConfigError(f"two groups are called {label!r}; give one another name")
            groups[label][task] = [entries[run.folder] for run in distinct(members, notes)]
    if (
        len(
            rivals := {
                x.config.opponent or "the default"
                for g in groups.values()
                for t in g.values()
                for x in t
            }
        )
        > 1
    ):
        raise ConfigError(
            f"these runs are scored against different opponents: {', '.join(sorted(rivals))}; "
            "choose one with --opponent, or play them against each other with --games"
        )
    if not groups:
        raise ConfigError("none of these runs has saved a policy yet; let them train for longer")
    return _on_common_tasks(groups, notes), notes


def opened_folders(dirs: Sequence[Any]) -> dict[Path, Folder]:
    return {x.path.resolve(): x for _, x in named_folders(dirs) if isinstance(x, Folder)}


def _folders(found: Sequence[LoggedRun]) -> str:
    return ", ".join(str(run.folder) for run in found)


def entry_of(run: LoggedRun, playing: Playing, opened: Mapping[Path, Folder]) -> Entry:
    has_config, own = (run.folder / folders.CONFIG).is_file(), run.settings.get("env")
    given = {"env": playing.env} if is_only_a_name(own) and callable(playing.env) else {}
    folder = opened.get(run.folder.resolve()) or Folder(run.folder, playing.trust_code, given)
    is_named = has_config if own is None else own and not (is_only_a_name(own) and not folder.given)
    config = folders.playing_config(
        folder, env=None if is_named else playing.env, opponent=playing.opponent
    )
    saved = read_snapshot(run.folder)
    counter = "env_step" if saved.get("env_step") else "train_iter"
    seed = config.seed if has_config else saved.get("seed", 0)
    return Entry(run, config, seed, saved.get(counter) or 0, _UNITS[counter], opened=folder)


def _labelled(
    found: list[LoggedRun], name: str | None, notes: list[str]
) -> list[tuple[str, list[LoggedRun]]]:
    """Each task's runs by their label. Presets differ between tasks, and that splits no group."""
    labelled: list[tuple[str, list[LoggedRun]]] = []
    for env, members in by_environment(found).items():
        parts = grouped(members)
        if name is not None and len(parts) > 1:
            notes.append(f"{name} joins runs of several configs on {env}: {'; '.join(parts)}")
        labelled += parts.items() if name is None else [(name, members)]
    return labelled


def _on_common_tasks(groups: Groups, notes: list[str]) -> Groups:
    tasks = sorted({task for group in groups.values() for task in group})
    common = [task for task in tasks if all(task in group for group in groups.values())]
    if not common:
        listed = "; ".join(f"{name} has {', '.join(group)}" for name, group in groups.items())
        raise ConfigError(
            f"no environment has runs of every group: {listed}. Give fewer folders, or join "
            "groups by giving them one name, as NAME=DIR"
        )
    if others := [task for task in tasks if task not in common]:
        notes.append(f"left out, as not every group has runs on them: {', '.join(others)}")
    return {name: {task: group[task] for task in common} for name, group in groups.items()}


def score(groups: Groups, playing: Playing) -> Groups:
    count = sum(len(entries) for group in groups.values() for entries in group.values())
    print(f"scoring {count:,} runs on {playing.episodes:,} episodes each", file=sys.stderr)
    return {
        name: {task: [_scored(x, playing) for x in entries] for task, entries in group.items()}
        for name, group in groups.items()
    }


def _scored(entry: Entry, playing: Playing) -> Entry:
    """Each seed has episodes of its own, so that their luck is a part of the intervals."""
    folder, ctx = entry.run.folder, OnlineRLContext()
    policy, design = policy_and_design(entry.opened)
    config = with_design(entry.config, design)
    # Beyond those of the run's own evaluations, and of `rlweave eval`.
    seed = entry.seed + (3 + playing.seed) * EVAL_SEED_OFFSET
    with scoring_env(config, playing.episodes, seed) as env:
        evaluator(
            policy, env, episodes=playing.episodes, chooses_best=False, opponent=config.rival()
        )(ctx)
    if ctx.eval_value is None or not math.isfinite(ctx.eval_value):
        raise NonFiniteError(f"the mean return of {folder} is {ctx.eval_value}; check the rewards")
    return entry._replace(score=ctx.eval_value, changed_code=sources.change_since(folder))
