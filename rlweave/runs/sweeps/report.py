"""How a sweep ends: the table, the plot and `results.json`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlweave.runs.plots.curves import METRICS, band, find_runs, smoothed
from rlweave.runs.plots.figures import Figure, make_figure
from rlweave.runs.sweeps.plan import write_json
from rlweave.runs.sweeps.results import RunResult, Setting, best_of, ranked
from rlweave.runs.sweeps.space import shown

_MOST_PLOTTED = 30
_COLORS = {"best": "C3", "finished": "C0"}


def number(score: float | None) -> str:
    if score is None:
        return "-"
    return f"{score:.1f}" if abs(score) >= 10 else f"{score:#.3g}"


def status(setting: Setting) -> str:
    if setting.status == "stopped" or (setting.status == "interrupted" and setting.share):
        return f"{setting.status} at {setting.share:.0%}"
    return setting.status


def label(setting: Setting) -> str:
    return " ".join(f"{_short(key)}={shown(value)}" for key, value in setting.values.items())


def _short(key: str) -> str:
    return key.removeprefix("policy.")


def table(settings: Sequence[Setting]) -> str:
    keys, best = [_short(key) for key in settings[0].values], best_of(settings)
    rows = [["setting", *keys, "IQM", "95% interval", "worst seed", "status"]]
    for setting in ranked(settings):
        interval = " to ".join(map(number, setting.interval or [None]))
        worst = None if setting.score is None else min(setting.scores)
        figures = number(setting.score), interval, number(worst)
        standing = "best" if setting is best and keys else status(setting)
        rows.append([str(setting.number), *map(shown, setting.values.values()), *figures, standing])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)


def _runs(setting: Setting) -> list[tuple[int, Path, RunResult]]:
    results = setting.runs or [RunResult()] * len(setting.folders)
    return [(*place, run) for place, run in zip(setting.folders.items(), results, strict=True)]


def failures(setting: Setting) -> list[str]:
    """What went wrong, each message once, and what the other seeds scored."""
    seeds: dict[str, list[str]] = {}
    for seed, _, run in _runs(setting):
        if run.error:
            seeds.setdefault(run.error, []).append(str(seed))
    lines = [f"seed {', '.join(which)}: {error}" for error, which in seeds.items()]
    if lines and setting.scores:
        lines.append(f"the other seeds scored {', '.join(map(number, setting.scores))}")
    return [setting.error, *lines] if setting.error else lines


def write_results(settings: Sequence[Setting], path: Path) -> None:
    rows = [
        {
            "setting": setting.number,
            "values": setting.values,
            "status": setting.status,
            "share": setting.share,
            "iqm": setting.score,
            "interval": setting.interval,
            "error": setting.error,
            "runs": [
                {"seed": seed, "folder": folder.relative_to(path.parent).as_posix()}
                | {"score": run.score, "error": run.error}
                for seed, folder, run in _runs(setting)
            ],
        }
        for setting in ranked(settings)
    ]
    best = best_of(settings)
    write_json(path, {"format": 1, "best": best and best.number, "settings": rows})


def write_plot(settings: Sequence[Setting], title: str, path: Path) -> None:
    make_figure(lambda: draw(settings, title), path, {"font.size": 9})


def draw(settings: Sequence[Setting], title: str) -> Any:
    """The leading settings' scores, above their learning curves."""

    leading, best = ranked(settings)[:_MOST_PLOTTED], best_of(settings)
    if len(settings) > len(leading):
        title += f" (the first {len(leading)} of {len(settings)} settings)"
    names = [textwrap.fill(f"{each.number}: {label(each)}".rstrip(": "), 48) for each in leading]
    height = 0.6 + len(names) * (0.08 + 0.14 * max(name.count("\n") + 1 for name in names))
    figure: Any = Figure(figsize=(8.5, height + 3.4), layout="constrained")
    above, below = (
        part.subplots() for part in figure.subfigures(2, height_ratios=[height + 0.4, 3])
    )
    for place, setting in enumerate(leading):
        color = _COLORS.get("best" if setting is best else setting.status, "0.6")
        _draw_scores(above, setting, place, color)
        _draw_curve(below, setting, color, is_best=setting is best)
    above.set_yticks(range(len(names)), names)
    above.set(ylim=(len(names) - 0.5, -0.5), title=title)
    more = ", with its 95% interval" * any(each.interval for each in leading)
    above.set_xlabel(f"evaluation return: each seed, and the interquartile mean{more}")
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def _draw_scores(axes: Any, setting: Setting, place: int, color: str) -> None:
    axes.plot(setting.scores, [place] * len(setting.scores), "|", color="0.2", zorder=3)
    if interval := setting.interval:
        axes.hlines(place, *interval, color=color, linewidth=6, alpha=0.4)
    if setting.score is not None:
        axes.plot(setting.score, place, "o", color=color, zorder=4)
    if setting.status != "finished":
        edge = axes.get_yaxis_transform()
        axes.text(1.01, place, status(setting), transform=edge, va="center", color="0.4")


def _draw_curve(axes: Any, setting: Setting, color: str, is_best: bool) -> None:
    logged = [folder for folder in setting.folders.values() if (folder / METRICS).is_file()]
    found = find_runs(logged) if logged else []
    for x, y, x_name, y_name in (
        ("env_step", "episode/return_mean", "environment steps", "training return"),
        ("train_iter", "eval/return_mean", "updates", "evaluation return"),  # offline recipes
    ):
        curves = [curve for run in found if (curve := run.curve(x, y))[0].any()]
        if curves and axes.get_xlabel() in ("", x_name):
            mean = band([smoothed(curve, 0.08 * np.max(curve[0])) for curve in curves])
            axes.plot(mean.x, mean.mean, color=color, linewidth=1 + is_best, zorder=2 + is_best)
            if setting.status == "finished":  # the others end in a heap
                axes.annotate(f" {setting.number}", (mean.x[-1], mean.mean[-1]), color=color)
            axes.set(xlabel=x_name, ylabel=f"{y_name}, mean of seeds")
            return
