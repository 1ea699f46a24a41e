"""`rlweave plot --overview`: one run's return, losses, entropy, KL, values and speed."""

import math
from fnmatch import fnmatchcase
from typing import Any

from matplotlib.ticker import EngFormatter

from rlweave.framework import ConfigError
from rlweave.middleware.logfiles import axis_of
from rlweave.runs.plots.curves import LoggedRun, smoothed
from rlweave.runs.plots.figures import Figure

# Each panel's title, and the metrics that it shows. A panel that has none is left out.
_PANELS = {
    "return": ("episode/return_mean", "eval/return_mean"),
    "episode length": ("episode/length", "eval/length"),
    "losses": ("*loss",),
    "entropy": ("*/entropy",),
    "exploration": ("schedule/epsilon", "*/temperature"),
    "KL divergence": ("*/approx_kl",),
    "values": ("*/q", "*train/value"),
    "explained variance": ("*/explained_variance",),
    "speed": ("speed/env_steps_per_second", "speed/updates_per_second"),
}


def draw_overview(run: LoggedRun, smooth: float, axis_names: dict[str, str]) -> Any:

    x = axis_of(run.rows[-1] if run.rows else {})
    names = sorted(name for name in set().union(*run.rows) if len(run.curve(x, name)[0]))
    shown = {
        title: found
        for title, patterns in _PANELS.items()
        if (found := [name for each in patterns for name in names if fnmatchcase(name, each)])
    }
    if not shown:
        raise ConfigError(f"{run.folder} has logged nothing yet; let it train for longer")
    rows = math.ceil(len(shown) / 3)
    figure = Figure(figsize=(13, 0.4 + 3.1 * rows), layout="constrained")
    figure.suptitle(str(run.folder))
    for place, (title, metrics) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(rows, 3, place)
        lines = []
        for metric in metrics:
            curve = run.curve(x, metric)
            is_sparse = len(curve[0]) < 30
            curve = curve if is_sparse else smoothed(curve, smooth * curve[0][-1])
            lines += axes.plot(*curve, marker="." * is_sparse, linewidth=1.4)
        axes.set(title=title, xlabel=axis_names[x], xlim=(0, None))
        if title == "explained variance":  # it has no lower bound
            axes.set_ylim(-0.2, 1.02)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(lines, metrics, fontsize=8, frameon=False)
    figure.curve_axes = figure.axes
    return figure
