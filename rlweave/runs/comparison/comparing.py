"""A comparison's course, from folders to tables."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.files import output_file, replacing
from rlweave.framework.options import Count, Natural, check
from rlweave.framework.process import process_restored
from rlweave.recipes.config import values
from rlweave.runs.comparison import analysis, matches, tables
from rlweave.runs.comparison.analysis import Scales
from rlweave.runs.comparison.entries import Groups, Playing, gather, score
from rlweave.runs.comparison.figure import draw
from rlweave.runs.folders import PathLike
from rlweave.runs.plots.figures import ENDINGS, Figure, LogAxis, Looks, make_figure

Against = Literal["steps", "time"]


class Comparison(dict[str, Any]):
    """What `rlweave compare --json` prints. As text it is the tables, and it has a `figure`."""

    figure: Figure | None = None
    _text: str

    def __repr__(self) -> str:
        return self._text


@process_restored()
def compare(
    *dirs: PathLike | Mapping[str, Any],
    episodes: int = 20,
    seed: int = 0,
    scale: Sequence[str] | Mapping[str, tuple[float, float]] = (),
    baseline: str | None = None,
    against: Against = "steps",
    output: PathLike | None = None,
    csv: PathLike | None = None,
    latex: PathLike | None = None,
    title: str | None = None,
    size: Sequence[float] = (),
    log: LogAxis | None = None,
    env: Any = None,
    opponent: Any = None,
    games: int | None = None,
    trust_code: bool = False,
) -> Comparison:
    """Score each run's final policy on new episodes, and compare the groups of runs.

    Runs of one config form a group, across environments too.

    Args:
        dirs: Folders of runs or sweeps, or that hold some. NAME=DIR makes its runs the group NAME.
        episodes: Episodes for each run to play.
        seed: Chooses the episodes.
        scale: ENV=LOW..HIGH, the returns that count as 0 and 1. Several environments have by
            default those of their worst and best run.
        baseline: The group to test each other one against. By default every pair is tested, or
            among more than five groups the leader against the rest.
        against: The x-axis of the learning curves.
        output: The .png, .svg or .pdf file to write.
        csv: Also write the figures of both tables to this .csv file.
        latex: Also write both tables to this .tex file.
        title: The figure's title.
        size: Its width and height, in inches.
        log: The axes of the learning curves to make logarithmic.
        env: The environment of the runs that name none, as those without a config.toml, or that
            name a class which cannot be imported.
        opponent: In a game, whom every run is scored against, in place of its own opponent.
        games: Play this many games between each pair of runs, and give only that table.
        trust_code: Run whatever code the runs name.
    """
    picture = None if output is None else output_file("--output", output, ENDINGS)
    wanted = ("--csv", csv, ".csv", tables.csv), ("--latex", latex, ".tex", tables.tex)
    files = {output_file(flag, path, [end]): form for flag, path, end, form in wanted if path}
    episodes, seed = check("episodes", episodes, Count), check("seed", seed, Natural)
    against, looks = check("against", against, Against), Looks(title, size, log).checked()
    if isinstance(scale, Mapping):
        scale = [f"{name}={float(low)}..{float(high)}" for name, (low, high) in scale.items()]
    scales = _scales(scale)
    if not dirs:
        raise ConfigError("no folder is given; run, for example, rlweave compare runs")
    if games is not None:
        if opponent or scales or baseline or files:
            raise ConfigError(
                "--games gives one table; leave out --opponent, --scale, --baseline, --csv "
                "and --latex"
            )
        playing = Playing(check("games", games, Count), seed, env, trust_code, "self")
        result = Comparison(matches=(played := matches.play(dirs, playing)), games=games)
        result._text = matches.text(played, games)
        return result
    playing = Playing(episodes, seed, env, trust_code, opponent)
    groups, notes = gather(dirs, playing)
    _require_known(groups, scales, baseline)
    found = analysis.compare(score(groups, playing), scales, baseline)
    found = found._replace(notes=[*notes, *found.notes])
    result = Comparison(json.loads(json.dumps(tables.data(found, episodes))))
    result._text = tables.text(found, episodes)
    for path, form in files.items():
        with replacing(path) as file:
            file.write(form(found).encode())
    result.figure = make_figure(lambda: draw(found, against), picture, {"font.size": 9}, looks)
    return result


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
