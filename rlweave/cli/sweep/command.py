"""The flags of `rlweave sweep`, its checks, and its course from start to report."""

import math
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import tyro

from rlweave.cli import runs, sources
from rlweave.cli.overwrite import ASIDE, is_saved, require_idle, run_files, set_aside
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.cli.sweep import report
from rlweave.cli.sweep.resources import Many, cluster_for, needs_of, placement, room_on
from rlweave.cli.sweep.results import ERROR, Setting, best_of, ranked
from rlweave.cli.sweep.space import Choices, Space, read_space, size, try_out, with_values
from rlweave.framework import ConfigError, RlweaveError
from rlweave.framework.checkpoints import locked
from rlweave.framework.errors import import_extra
from rlweave.framework.options import check
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.catalog import recipe_name

RESULTS, PLOT, BEST = "results.json", "sweep.png", f"best/{runs.CONFIG}"
_USUAL_SETTINGS = 20


class SweepError(RlweaveError):
    """A sweep in which no setting finished."""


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
    early_stopping: bool = True
    """Stop settings that are below the median after a quarter, or half, of their training."""
    run_dir: Path | None = None
    """Where to save the sweep; by default a new folder under runs/."""
    overwrite: bool = False
    """Delete the sweep that is already in that folder."""
    cpus: int | None = None
    """CPUs for a cluster that starts on this machine; by default all of them."""
    cpus_per_run: float | None = None
    """By default --threads plus --env-workers."""
    gpus_per_run: float | None = None
    """By default 1 with --device cuda. With a fraction, runs share a GPU."""
    parallel_settings: int | None = None
    """Settings to train at once; by default enough to fill the cluster. 1 is repeatable."""


def main(arguments: Sequence[str]) -> None:
    config, flags = parse_recipe(SweepFlags, "sweep", arguments)
    space = read_space([word for words in flags.search for word in words], config)
    seeds = range(config.seed, config.seed + check("--seeds", flags.seeds, Many))
    count = _setting_count(flags, space)
    needs = needs_of(config, flags.cpus_per_run, flags.gpus_per_run)
    at_once = check("--parallel-settings", flags.parallel_settings, Many | None)
    has_limits = any(config.limits().values())
    cluster = cluster_for(config.ray_address, flags.cpus, needs["num_cpus"], count * len(seeds))
    device, variables = placement(config.device, needs["num_gpus"], cluster.is_local)
    _check_folder(flags)
    if "random_steps" not in space:
        runs.require_time_to_learn(config)
    try_out(space, config)
    for module in ("ray.tune", "optuna"):
        import_extra(module, "ray", "rlweave sweep")
    from rlweave.cli.sweep.search import SettingSearcher, quiet_libraries, run_search

    # The folder is held until the report is written, and Ray only until the runs have ended.
    with ExitStack() as held, ExitStack() as running:
        running.enter_context(patch.dict(os.environ, variables))
        ray = running.enter_context(cluster)
        usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        running.callback(signal.signal, signal.SIGTERM, usual)
        room = room_on(ray, needs)
        stem = f"sweep-{runs.run_name(config).rpartition('-')[0]}"
        folder = flags.run_dir or runs.default_folder(config, stem)
        held.enter_context(locked(folder, "sweep"))
        _check_folder(flags)  # again: another sweep may have come and gone while Ray started
        held.enter_context(_replacing_sweep(folder))
        placed = config.merged({"ray_address": None, "device": device})
        sweep = Sweep(placed, seeds, count, folder, sources.of_recipe(config))
        _say(f"training {count} × {len(seeds)} runs (settings × seeds) in {folder}")
        try:
            with quiet_libraries():
                run_search(
                    SettingSearcher(space, count, config.seed, sweep.begin, sweep.end),
                    needs,
                    at_once=min(count, at_once or room // len(seeds) + 1),
                    early_stopping=flags.early_stopping and has_limits and count > 1,
                )
        except (KeyboardInterrupt, SystemExit):
            running.close()  # first end the runs, which are still writing their logs
            _say("interrupted; `rlweave resume` goes on with any one run")
            sweep.report()
            raise
        running.close()
        sweep.report()
    if best_of(sweep.settings) is None:
        raise SweepError("no setting finished, so none is the best; fix the failures above")


@dataclass
class Sweep:
    """Gives each setting its folders, and keeps the user and `results.json` up to date."""

    config: RecipeConfig
    seeds: range
    count: int
    folder: Path
    texts: dict[str, str] = field(default_factory=dict)  # the recipe's source at the start
    settings: list[Setting] = field(default_factory=list)

    def begin(self, values: dict[str, Any]) -> Setting:
        number = len(self.settings) + 1
        parent = self.folder / f"setting-{number:0{len(str(self.count))}}"
        setting = Setting(number, values, {seed: parent / f"seed-{seed}" for seed in self.seeds})
        self.settings.append(setting)
        try:
            config = runs.anchored(with_values(self.config, values))
        except ConfigError as error:
            setting.error = str(error)
            return setting
        for seed, folder in setting.folders.items():
            save_config(config.merged({"seed": seed}), folder / runs.CONFIG)
            sources.write(self.texts, folder)
        return setting

    def end(self, setting: Setting) -> None:
        report.write_results(self.settings, self.folder / RESULTS)
        score = "" if setting.score is None else f", IQM {report.number(setting.score)}"
        name = f"setting {setting.number} of {self.count}"
        _say(f"{name} {report.status(setting)}{score}  {report.label(setting)}")
        for line in report.failures(setting):
            _say(f"  {line}")
        if traces := [path for run in setting.folders.values() for path in run.glob(ERROR)]:
            _say(f"  for the traceback, see {traces[0]}")

    def report(self) -> None:
        if not self.settings:
            return
        report.write_results(self.settings, self.folder / RESULTS)
        if best := best_of(self.settings):
            config = runs.stored_config(best.folders[self.config.seed], trust_code=True)
            save_config(config, self.folder / BEST)
        print(report.table(self.settings), end="\n\n")
        if best and (rivals := _rivals(best, self.settings)):
            print(f"settings whose interval overlaps the best one's: {', '.join(rivals)}")
        title = f"{recipe_name(self.config)} on {self.config.env}"
        report.write_plot(self.settings, title, self.folder / PLOT)
        print(f"wrote {RESULTS} and {PLOT} in {self.folder}")
        if best:
            file = shlex.quote(str(self.folder / BEST))
            print(f"to train with setting {best.number}, run: rlweave train --config {file}")


def _rivals(best: Setting, settings: Sequence[Setting]) -> list[str]:
    low = (best.interval or [math.inf])[0]
    others = [each for each in ranked(settings) if each.status == "finished" and each is not best]
    return [str(each.number) for each in others if (ends := each.interval) and ends[1] >= low]


def _say(line: str) -> None:
    print(line.rstrip(), file=sys.stderr)


def _setting_count(flags: SweepFlags, space: Space) -> int:
    asked = check("--settings", flags.settings, Many | None)
    if not space and asked not in (None, 1):
        raise ConfigError("--settings needs something to vary; add --search, or use --seeds N")
    if asked is None and all(isinstance(part, Choices) for part in space.values()):
        return check("the number of combinations (or else --settings)", size(space), Many)
    return int(min(asked or _USUAL_SETTINGS, size(space)))


def _check_folder(flags: SweepFlags) -> None:
    folder = flags.run_dir or Path("runs")
    for path in (folder, *folder.parents):
        if path.is_file():
            raise ConfigError(f"{path} is a file; give --run-dir a folder")
    is_taken = any(folder.glob("[!.]*")) or (folder / ASIDE).exists()
    if flags.run_dir and not flags.overwrite and is_taken:
        raise ConfigError(
            f"{folder} is not empty; choose another --run-dir, or add --overwrite to replace "
            "the sweep in it"
        )


def _runs_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("setting-[0-9]*/seed-[0-9]*") if path.is_dir()]


def _sweep_files(folder: Path) -> list[Path]:
    paths = [folder / name for name in (RESULTS, PLOT, BEST)]
    for run in _runs_in(folder):
        paths += [*run_files(run), run / ERROR, *run.glob(".*.lock")]
    return [path for path in paths if path.is_file()]


def _replacing_sweep(folder: Path) -> AbstractContextManager[None]:
    """Only a sweep's own files are ever deleted, and none while one of its runs is training."""
    for run in _runs_in(folder):
        with locked(run, "run"):
            require_idle(run)
    return set_aside(folder, _sweep_files, lambda sweep: any(map(is_saved, _runs_in(sweep))))
