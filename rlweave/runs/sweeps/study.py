"""One recipe on one environment: its settings, their folders, and its report."""

import json
import math
import shlex
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.recipes import RecipeConfig, save_config
from rlweave.recipes.catalog import recipe_name
from rlweave.runs import folders, sources
from rlweave.runs.sweeps import report
from rlweave.runs.sweeps.plan import read_json, write_json
from rlweave.runs.sweeps.results import ERROR, SCORES, Setting, best_of, ranked
from rlweave.runs.sweeps.space import Space, with_values

RESULTS, PLOT, BEST, SETTING = "results.json", "sweep.png", f"best/{folders.CONFIG}", "setting.json"


@dataclass
class Study:
    """Gives each setting its folders, and keeps the user and `results.json` up to date."""

    config: RecipeConfig
    seeds: range
    count: int
    folder: Path
    space: Space = field(default_factory=dict)
    is_alone: bool = True  # in its sweep
    texts: dict[str, str] = field(default_factory=dict)  # the recipe's source at the start
    settings: list[Setting] = field(default_factory=list)
    _warned: set[str] = field(default_factory=set)

    @property
    def title(self) -> str:
        return f"{recipe_name(self.config)} on {self.config.env}"

    def given(self) -> bytes:
        """The code that Python gave, for the processes of its runs."""
        return cloudpickle.dumps(folders.given_in(self.config))

    def results(self) -> dict[str, Any]:
        about = {"recipe": recipe_name(self.config), "env": str(self.config.env)}
        return about | {"folder": str(self.folder), **read_json(self.folder / RESULTS)}

    def _parent(self, number: int) -> Path:
        return self.folder / f"setting-{number:0{len(str(self.count))}}"

    def recall(self, number: int) -> dict[str, Any] | None:
        """The values that this setting had before the sweep was interrupted, as JSON holds them."""
        return read_json(self._parent(number) / SETTING).get("values")

    def begin(self, values: dict[str, Any]) -> Setting:
        """Make the next setting's runs. Those that an earlier attempt made stay as they are."""
        parent = self._parent(number := len(self.settings) + 1)
        setting = Setting(number, values, {seed: parent / f"seed-{seed}" for seed in self.seeds})
        self.settings.append(setting)
        if not (earlier := read_json(parent / SETTING)):
            write_json(parent / SETTING, {"values": values})
        elif earlier.get("values") != json.loads(json.dumps(values)):
            raise ConfigError(f"{parent} had other values; put the sweep's search back as it was")
        setting.stopped_at = earlier.get("stopped_at")
        try:
            config = folders.anchored(with_values(self.config, values))
        except ConfigError as error:
            setting.error = str(error)
            return setting
        for seed, folder in setting.folders.items():
            if not (folder / folders.CONFIG).exists():
                sources.write(self.texts, folder)
                save_config(config.merged({"seed": seed}), folder / folders.CONFIG)
            stages = read_json(folder / SCORES).values()
            setting.reached = max([setting.reached, *(stage["share"] for stage in stages)])
        return setting

    def end(self, setting: Setting) -> None:
        if setting.status == "stopped":
            record = {"values": setting.values, "stopped_at": setting.share}
            write_json(self._parent(setting.number) / SETTING, record)
        report.write_results(self.settings, self.folder / RESULTS)
        for message in sorted({m for run in setting.runs for m in run.warnings} - self._warned):
            self._warned.add(message)
            warnings.warn(message, RlweaveWarning, stacklevel=1)
        score = "" if setting.score is None else f", IQM {report.number(setting.score)}"
        name = f"{f'{self.title}: ' * (not self.is_alone)}setting {setting.number} of {self.count}"
        say(f"{name} {report.status(setting)}{score}  {report.label(setting)}")
        for line in report.failures(setting):
            say(f"  {line}")
        if traces := [path for run in setting.folders.values() for path in run.glob(ERROR)]:
            say(f"  for the traceback, see {traces[0]}")

    def report(self) -> None:
        if not self.settings:
            return
        report.write_results(self.settings, self.folder / RESULTS)
        if best := best_of(self.settings):
            config = folders.stored_config(best.folders[self.config.seed], trust_code=True)
            save_config(config, self.folder / BEST)
        if not self.is_alone:
            print(f"\n{self.title}")
        print(report.table(self.settings), end="\n\n")
        if best and (rivals := _rivals(best, self.settings)):
            print(f"settings whose interval overlaps the best one's: {', '.join(rivals)}")
        report.write_plot(self.settings, self.title, self.folder / PLOT)
        print(f"wrote {RESULTS} and {PLOT} in {self.folder}")
        if best:
            file = shlex.quote(str(self.folder / BEST))
            print(f"to train with setting {best.number}, run: rlweave train --config {file}")


def _rivals(best: Setting, settings: Iterable[Setting]) -> list[str]:
    low = (best.interval or [math.inf])[0]
    others = [each for each in ranked(settings) if each.status == "finished" and each is not best]
    return [str(each.number) for each in others if (ends := each.interval) and ends[1] >= low]


def say(line: str) -> None:
    print(line.rstrip(), file=sys.stderr)
