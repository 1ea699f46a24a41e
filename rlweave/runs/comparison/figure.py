"""Draws a comparison."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.ticker import EngFormatter

from rlweave.framework import RlweaveWarning
from rlweave.runs.comparison.analysis import Comparison, Estimate
from rlweave.runs.comparison.series import Line, learning_curves, profiles
from rlweave.runs.comparison.tables import printable
from rlweave.runs.plots.figures import Figure, line_styles


def draw(result: Comparison, against: str) -> Any:
    """The IQMs and the chances of improvement, above the profiles and the learning curves."""

    styles = line_styles(group.name for group in result.groups)
    colors = {name: style["color"] for name, style in styles.items()}
    iqms = [(_wrapped(x.name), x.iqm, colors[x.name]) for x in result.groups]
    chances = [(_wrapped(f"{x.name} > {x.other}"), x.chance, colors[x.name]) for x in result.pairs]
    height = 1 + max(sum(0.3 + 0.15 * x[0].count("\n") for x in rows) for rows in (iqms, chances))
    figure: Any = Figure(figsize=(10, height + 3.6), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[height, 3.6])
    (left, right), (profile, curve) = above.subplots(1, 2), below.subplots(1, 2)
    score = f"{'normalised ' * bool(result.scales)}return"
    tasks = result.tasks[0] if len(result.tasks) == 1 else f"{len(result.tasks)} environments"
    has_intervals = any(group.iqm.interval for group in result.groups)
    figure.suptitle(f"Final policies on {printable(tasks)}{', with 95% intervals' * has_intervals}")

    _draw_estimates(left, iqms, f"IQM of the {score}")
    if chances:
        _draw_estimates(right, chances, "probability of improvement")
        right.set_xlim(-0.02, 1.02)
        right.axvline(0.5, color="0.5", linewidth=1)
    else:
        right.remove()
    _draw_lines(profile, styles, profiles(result), score, "share of runs above that")
    if curves := learning_curves(result, against):
        _draw_lines(curve, styles, *curves)
        figure.curve_axes = [curve]
        if curve.get_xlim()[1] > 1_000:
            curve.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        message = "some runs have logged fewer than two returns, so there are no learning curves"
        warnings.warn(message, RlweaveWarning, stacklevel=2)
        curve.remove()
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def _wrapped(name: str) -> str:
    return textwrap.fill(printable(name), 36, break_on_hyphens=False, max_lines=8)


def _draw_estimates(axes: Any, rows: Sequence[tuple[str, Estimate, str]], label: str) -> None:
    for place, (_, estimate, color) in enumerate(rows):
        if estimate.interval:
            axes.hlines(place, *estimate.interval, color=color, linewidth=9, alpha=0.4)
        axes.plot(estimate.value, place, "o", color=color)
    axes.set_yticks(range(len(rows)), [name for name, *_ in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)


def _draw_lines(axes: Any, styles: Any, lines: Sequence[Line], x_name: str, y_name: str) -> None:
    """In the groups' colours, so that the panel of IQMs is the legend."""
    for line, style in zip(lines, styles.values(), strict=True):
        axes.plot(line.x, line.y, **style)
        if line.band is not None:
            axes.fill_between(line.x, *line.band, color=style["color"], alpha=0.2, linewidth=0)
    axes.set(xlabel=x_name, ylabel=y_name)
