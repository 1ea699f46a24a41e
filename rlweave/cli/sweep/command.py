"""The flags of `rlweave sweep`, their checks, and the folder that a new sweep takes."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, get_type_hints

import tyro

from rlweave.cli import runs
from rlweave.cli.flags import flag_of
from rlweave.cli.overwrite import ASIDE, is_saved, require_idle, run_files, set_aside
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.cli.sweep.plan import Plan
from rlweave.cli.sweep.results import ERROR, SCORES
from rlweave.cli.sweep.space import Space, try_out
from rlweave.cli.sweep.stages import Course
from rlweave.cli.sweep.study import BEST, PLOT, RESULTS, SETTING
from rlweave.framework import ConfigError
from rlweave.framework.checkpoints import locked
from rlweave.framework.options import check
from rlweave.framework.origins import BASE, SWEEP
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.catalog import recipe_name

_NUMBERS = ("seeds", "settings", "cpus", "cpus_per_run", "gpus_per_run", "parallel_settings")


@dataclass(frozen=True, kw_only=True)
class SweepFlags(RecipeFlags):
    search: Annotated[
        list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="KEY=VALUES [...]")
    ] = field(default_factory=list)
    """What to vary: batch-size=64,128 or epochs=2..20 or policy.learning-rate=1e-4..1e-2:log."""
    seeds: int = 5
    """Runs for each setting, with seeds that count up from --seed."""
    settings: int | None = None
    """Settings to try; by default every combination of lists, or 20 if there is a range."""
    early_stopping: bool = False
    """Stop settings that are below the median after a quarter, or half, of their training. It
    needs Ray, and is on by default where a search chooses the settings."""
    run_dir: Path | None = None
    """Where to save the sweep; by default a new folder under runs/."""
    overwrite: bool = False
    """Delete the sweep that is already in that folder."""
    cpus: int | None = None
    """How many of this machine's CPUs to use; by default all of them."""
    cpus_per_run: float | None = None
    """By default --threads plus --env-workers."""
    gpus_per_run: float | None = None
    """By default 1 with --device cuda. With a fraction, runs share a GPU."""
    parallel_settings: int | None = None
    """Settings to train at once; by default enough to fill the CPUs. 1 is repeatable."""


def main(arguments: Sequence[str]) -> None:
    parsed = [parse_recipe(SweepFlags, "sweep", line) for line in _lines(arguments)]
    configs, flags = [runs.anchored(config) for config, _ in parsed], parsed[0][1]
    names = [runs.run_name(config).rpartition("-")[0] for config in configs]
    for name in (name for name in names if names.count(name) > 1):
        raise ConfigError(f"{name} would be trained twice; give each recipe and environment once")
    kinds = get_type_hints(Plan, include_extras=True)
    is_said = {"--early-stopping", "--no-early-stopping"} & set(map(flag_of, arguments))
    plan = Plan(
        studies=tuple(names) if len(names) > 1 else (".",),
        search=tuple(word for words in flags.search for word in words),
        early_stopping=flags.early_stopping if is_said else None,
        **{x: check(flag_of(f"--{x}"), getattr(flags, x), kinds[x]) for x in _NUMBERS},
    )
    course = Course(plan, configs)
    _check_folder(flags)
    for config, space in zip(configs, course.spaces, strict=True):
        _try_out(config, space, is_alone=len(configs) == 1)
    with course:
        stem = f"sweep-{names[0]}" if len(names) == 1 else "sweep"
        folder = flags.run_dir or runs.default_folder(configs[0], stem)
        with locked(folder, "sweep"):
            _check_folder(flags)  # again: another sweep may have come and gone while Ray started
            with _replacing_sweep(folder):
                for name, config in zip(plan.studies, configs, strict=True):
                    save_config(config, folder / name / BASE)
                plan.save(folder)
                course.run(folder)


def _lines(arguments: Sequence[str]) -> list[list[str]]:
    """The command line once for each recipe on each environment."""
    recipes = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    envs: list[str] = []
    others, is_env = [], False
    for word in arguments[len(recipes) :]:
        is_env = flag_of(word) == "--env" or (is_env and not word.startswith("-"))
        if not is_env:
            others.append(word)
        elif word != "--env":
            envs.append(word.removeprefix("--env="))
    firsts = [[recipe] for recipe in recipes] or [[]]
    lasts = [[f"--env={env}"] for env in envs] or [["--env"] * ("--env" in arguments)]
    return [[*first, *others, *last] for first in firsts for last in lasts]


def _try_out(config: RecipeConfig, space: Space, is_alone: bool) -> None:
    if not config.env:
        raise ConfigError("a sweep scores its runs in an environment; add --env ID")
    try:
        if "random_steps" not in space:
            runs.require_time_to_learn(config)
        try_out(space, config)
    except ConfigError as error:
        if is_alone:
            raise
        raise ConfigError(f"{recipe_name(config)} on {config.env}: {error}") from error


def _check_folder(flags: SweepFlags) -> None:
    folder = flags.run_dir or Path("runs")
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file; give --run-dir a folder")
    is_taken = any(folder.glob("[!.]*")) or (folder / ASIDE).exists()
    if flags.run_dir and not flags.overwrite and is_taken:
        going_on = "go on with its sweep by `rlweave resume`, " * (folder / SWEEP).exists()
        raise ConfigError(
            f"{folder} is not empty; {going_on}choose another --run-dir, or add --overwrite to "
            "replace the sweep in it"
        )


def _studies_in(folder: Path) -> list[Path]:
    """Not another sweep's, which has a plan of its own."""
    inside = [file.parent for file in folder.glob(f"[!.]*/{BASE}")]
    return [folder, *(x for x in inside if (folder / SWEEP).exists() and not (x / SWEEP).exists())]


def _runs_in(folder: Path) -> list[Path]:
    found = (x for study in _studies_in(folder) for x in study.glob("setting-[0-9]*/seed-[0-9]*"))
    return [path for path in found if path.is_dir()]


def _sweep_files(folder: Path) -> list[Path]:
    own = (SWEEP, BASE, RESULTS, PLOT, BEST, f"setting-[0-9]*/{SETTING}")
    paths = [path for study in _studies_in(folder) for name in own for path in study.glob(name)]
    for run in _runs_in(folder):
        paths += [*run_files(run), run / ERROR, run / SCORES, *run.glob(".*.lock")]
    return [path for path in paths if path.is_file()]


def _replacing_sweep(folder: Path) -> AbstractContextManager[None]:
    """Only a sweep's own files are ever deleted, and none while one of its runs is training."""
    for run in _runs_in(folder):
        with locked(run, "run"):
            require_idle(run)
    return set_aside(folder, _sweep_files, lambda sweep: any(map(is_saved, _runs_in(sweep))))
