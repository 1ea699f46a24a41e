"""The flags of `rlweave compare`, and its course from folders to tables."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from rlweave.cli import values
from rlweave.cli.compare import tables
from rlweave.cli.compare.analysis import Scales, compare
from rlweave.cli.compare.entries import Groups, Playing, gather, score
from rlweave.cli.compare.figure import write_figure
from rlweave.cli.flags import output_file, parse
from rlweave.framework import ConfigError, tune_process
from rlweave.framework.errors import suggest
from rlweave.framework.files import replacing
from rlweave.framework.options import Count, Natural, check


@dataclass(frozen=True)
class CompareFlags:
    """Score each run's final policy on new episodes, and compare the groups of runs.

    Runs of one config form a group, across environments too.
    """

    dirs: tyro.conf.Positional[tuple[str, ...]]
    """Folders of runs or sweeps, or that hold some. NAME=DIR makes its runs the group NAME."""
    episodes: int = 20
    """Episodes for each run to play."""
    seed: int = 0
    """Chooses the episodes."""
    scale: tuple[str, ...] = ()
    """ENV=LOW..HIGH: the returns that count as 0 and 1. Several environments have by default
    those of their worst and best run."""
    baseline: str | None = None
    """The group to test each other one against. By default every pair is tested, or among more
    than five groups the leader against the rest."""
    against: Literal["steps", "time"] = "steps"
    """The x-axis of the learning curves."""
    output: Path = Path("compare.png")
    """The .png, .svg or .pdf file to write."""
    json: bool = False
    """Print one JSON object, with every run's score, in place of the tables."""
    csv: Path | None = None
    """Also write the figures of both tables to this .csv file."""
    latex: Path | None = None
    """Also write both tables to this .tex file."""
    env: str | None = None
    """The environment of the runs that name none, as those without a config.toml."""
    trust_code: bool = False
    """Run whatever code the runs name."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(CompareFlags, "compare", arguments)
    output = output_file("--output", flags.output, [".png", ".svg", ".pdf"])
    wanted = (
        ("--csv", flags.csv, ".csv", tables.csv),
        ("--latex", flags.latex, ".tex", tables.tex),
    )
    files = {output_file(flag, path, [end]): form for flag, path, end, form in wanted if path}
    episodes, seed = check("episodes", flags.episodes, Count), check("seed", flags.seed, Natural)
    scales = _scales(flags.scale)
    if not flags.dirs:
        raise ConfigError("no folder is given; run, for example, rlweave compare runs")
    playing = Playing(episodes, seed, flags.env, flags.trust_code)
    groups, notes = gather(flags.dirs, playing)
    _require_known(groups, scales, flags.baseline)
    tune_process()
    result = compare(score(groups, playing), scales, flags.baseline)
    result = result._replace(notes=[*notes, *result.notes])
    print(
        json.dumps(tables.data(result, episodes)) if flags.json else tables.text(result, episodes)
    )
    for path, form in files.items():
        with replacing(path) as file:
            file.write(form(result).encode())
    write_figure(result, flags.against, output)
    if not flags.json:
        print(f"wrote {', '.join(map(str, (output, *files)))}")


def _require_known(groups: Groups, scales: Scales, baseline: str | None) -> None:
    tasks = list(next(iter(groups.values())))
    if baseline is not None and baseline not in groups:
        raise ConfigError(
            f"--baseline: there is no group {baseline!r}; {suggest(baseline, groups)}"
        )
    if scales and (missing := [task for task in tasks if task not in scales]):
        raise ConfigError(f"--scale lacks {', '.join(missing)}; give it for every environment")


def _scales(words: Sequence[str]) -> Scales:
    scales = {}
    for word in words:
        env, _, span = (part.strip() for part in word.rpartition("="))
        if not env or span.count("..") != 1 or "..." in span:
            raise ConfigError(f"--scale {word}: write ENV=LOW..HIGH, as in CartPole-v1=0..500")
        low, high = (values.number(end, float) for end in span.split(".."))
        if not -math.inf < low < high < math.inf:
            raise ConfigError(f"--scale {word}: go from a lower return to a higher, both finite")
        if env in scales:
            raise ConfigError(f"--scale has {env} twice; keep one")
        scales[env] = low, high
    return scales
