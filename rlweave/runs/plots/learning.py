"""Draws learning curves."""

import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.errors import suggest
from rlweave.framework.files import output_file
from rlweave.framework.options import Fraction, check
from rlweave.runs.folders import PathLike
from rlweave.runs.plots.curves import (
    Band,
    LoggedRun,
    band,
    by_environment,
    distinct,
    grouped,
    named_runs,
    smoothed,
)
from rlweave.runs.plots.designs import Records, draw_designs
from rlweave.runs.plots.figures import ENDINGS, Figure, LogAxis, Looks, line_styles, make_figure
from rlweave.runs.plots.overview import draw_overview

_AXES = {"env_step": "environment steps", "train_iter": "updates", "iteration": "iterations"}
_RETURNS = {"episode/return_mean": "training return", "eval/return_mean": "evaluation return"}


def plot(
    *dirs: PathLike | Mapping[str, Any],
    output: PathLike | None = None,
    metric: str | None = None,
    smooth: float = 0.08,
    overview: bool = False,
    title: str | None = None,
    size: Sequence[float] = (),
    log: LogAxis | None = None,
) -> Figure:
    """Draw learning curves. Runs of one config become their mean, with a 95% band from five on.

    The designs that coadapt has tried are drawn below, unless a metric is asked for.

    Args:
        dirs: Runs' folders, or folders that hold runs. NAME=DIR makes its runs the curve NAME.
        output: The .png, .svg or .pdf file to write.
        metric: A name in metrics.jsonl, such as eval/return or train/loss; by default
            episode/return.
        smooth: The width of the moving mean, as a share of the x-axis; 0 turns it off.
        overview: Draw one run's return, losses, entropy, KL, values and speed on one page.
        title: The figure's title.
        size: Its width and height, in inches.
        log: The axes to make logarithmic.

    Returns:
        A matplotlib figure.
    """
    path = None if output is None else output_file("--output", output, ENDINGS)
    smooth, looks = check("smooth", smooth, Fraction), Looks(title, size, log).checked()
    if not dirs:
        raise ConfigError("no folder is given; run, for example, rlweave plot runs")
    runs = [run._replace(name=name) for name, found in named_runs(dirs).items() for run in found]
    if overview:
        if len(runs) > 1 or metric is not None:
            raise ConfigError(
                "--overview shows all of one run; give one run's folder, and no metric"
            )
        figure = make_figure(lambda: draw_overview(runs[0], smooth, _AXES), path, looks=looks)
        figure.set_label(f"an overview of {runs[0].folder}")
        return figure
    has_designs, metric = metric is None, _metric(runs, metric)
    shown = [run for run in runs if _has(run, metric)]
    if left_out := [str(run.folder) for run in runs if not _has(run, metric)]:
        message = f"there is no {metric} in {', '.join(left_out)}"
        warnings.warn(message, RlweaveWarning, stacklevel=2)

    shown = distinct(shown, notes := list[str]())
    for note in notes:
        warnings.warn(note, RlweaveWarning, stacklevel=2)
    designs = _designs(shown) if has_designs else []
    figure = make_figure(lambda: draw(shown, metric, smooth, designs), path, looks=looks)
    figure.set_label(f"{metric}{' and the designs' * bool(designs)} of {_counted(shown)}")
    return figure


def _designs(runs: Sequence[LoggedRun]) -> list[tuple[str, list[Records]]]:
    """A title and each run's records, for each config that has any."""
    found: dict[tuple[str, int], list[Records]] = {}
    for env, members in by_environment(runs).items():
        for label, group in grouped(members).items():
            for records in filter(None, map(LoggedRun.designs, group)):
                title = f"designs of {label}{f' on {env}' * bool(env)}"
                found.setdefault((title, len(records[0]["design"])), []).append(records)
    return [(textwrap.fill(title, 80), group) for (title, _), group in found.items()]


def _has(run: LoggedRun, metric: str) -> bool:
    return any(len(run.curve(x, metric)[0]) for x in _AXES)


def _metric(runs: Sequence[LoggedRun], asked: str | None) -> str:
    for name in _RETURNS if asked is None else (asked, f"{asked}_mean", f"train/{asked}"):
        if any(_has(run, name) for run in runs):
            return name
    known = sorted({k for run in runs for row in run.rows for k in row if row[k] is not None})
    if not known:
        raise ConfigError("these runs have logged nothing yet; let them train for longer")
    if asked is None:
        raise ConfigError(f"no episode has ended yet; for --metric, choose from {', '.join(known)}")
    raise ConfigError(f"no run has logged {asked!r}; {suggest(asked, known)}")


def _counted(runs: Sequence[LoggedRun]) -> str:
    return f"{len(runs)} run{'s' * (len(runs) > 1)}"


def draw(
    runs: Sequence[LoggedRun],
    metric: str,
    smooth: float,
    designs: Sequence[tuple[str, list[Records]]] = (),
) -> Any:
    """A figure with a panel for each environment. It needs no backend and no pyplot."""

    panels = {env: grouped(members) for env, members in by_environment(runs).items()}
    styles = line_styles(label for groups in panels.values() for label in groups)
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    legend_lines = max(sum(len(k) // 70 + 1 for k in groups) for groups in panels.values())
    heights = [(4.2 + 0.19 * legend_lines) * rows, *[3.6] * len(designs)]
    figure = Figure(figsize=(6.8 * columns, sum(heights)), layout="constrained")
    curves, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    for part, (title, records) in zip(below, designs, strict=True):
        draw_designs(part, title, records)
    for place, (env, groups) in enumerate(panels.items(), 1):
        axes = curves.add_subplot(rows, columns, place)
        axes.set(title=env, ylabel=_RETURNS.get(metric, metric))
        _draw_panel(axes, groups, styles, metric, smooth)
        figure.curve_axes = [*figure.curve_axes, axes]
    return figure


def _draw_panel(
    axes: Any, groups: dict[str, list[LoggedRun]], styles: Any, metric: str, smooth: float
) -> None:

    runs = [run for group in groups.values() for run in group]
    x = next((x for x in _AXES if all(_spreads(run, x, metric) for run in runs)), "iteration")
    lines, names, is_ragged, has_band = [], [], False, False
    for label, group in groups.items():
        raw = [curve for run in group if len((curve := run.curve(x, metric))[0])]
        if not raw:
            raise ConfigError(f"{label} counts none of the other runs' steps; plot it apart")
        width = smooth * max(xs[-1] for xs, _ in raw)
        curves = [smoothed(curve, width) for curve in raw]
        mean = band(curves)
        lines.append(_draw_band(axes, mean, styles[label]))
        has_band |= (is_known := bool(np.isfinite(mean.low).any()))
        for curve in curves if len(curves) > 1 and not is_known else ():
            axes.plot(*curve, color=styles[label]["color"], linewidth=0.6, alpha=0.5)
        is_ragged |= bool(mean.runs[-1] < len(curves))
        short = sum(bool(run.shortfall) for run in group)
        name = f"{label} ({_counted(group)}{f', {short} unfinished' * bool(short)})"
        names.append(textwrap.fill(name, 75, break_on_hyphens=False))
    axes.set(xlabel=_AXES[x], xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="x", integer=True, nbins=7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    note = (
        "mean of runs" * (len(runs) > len(groups)) + ", with its 95% bootstrap interval" * has_band
    )
    note += "; dotted after a run has ended" * is_ragged
    below = {"loc": "upper left", "bbox_to_anchor": (0, -0.14), "alignment": "left"}
    axes.legend(lines, names, title=note, title_fontsize=8, fontsize=9, frameon=False, **below)


def _spreads(run: LoggedRun, x: str, metric: str) -> bool:
    """Whether the count moves while the metric is logged, as steps do not in a warm-up."""
    places = run.curve(x, metric)[0]
    return bool(places.any()) and 2 * len(places) >= len(run.curve("iteration", metric)[0])


def _draw_band(axes: Any, curve: Band, style: dict[str, Any]) -> Any:
    """The mean is dotted after the first of its runs has ended."""
    x, mean, low, high, count = curve
    # Runs log their first episode at slightly different steps, which is not worth showing.
    color, is_whole = style["color"], count >= np.maximum.accumulate(count)
    axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    if not is_whole.all():
        axes.plot(x, mean, color=color, linestyle=":", linewidth=1.2, marker="." * (len(x) < 30))
    style = style | {"marker": "." * (len(x) < 30)}
    return axes.plot(x, np.where(is_whole, mean, np.nan), linewidth=1.8, **style)[0]
