"""The panels of `rlweave plot` that show the designs which runs have tried."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Records = list[dict[str, Any]]

_KINDS = {"fixed": ("C7", "s"), "random": ("C1", "^"), "optimized": ("C0", "o")}  # colour, marker
_BEST = {"marker": "*", "s": 190, "facecolors": "none", "edgecolors": "black", "zorder": 3}


def draw_designs(figure: Any, title: str, runs: Sequence[Records]) -> None:
    """Each design's return, in the order tried, and beside that the designs themselves."""
    returns, places = figure.subplots(1, 2)
    records = [{**record, "number": k} for run in runs for k, record in enumerate(run, 1)]
    bests = [max(reversed(list(enumerate(run, 1))), key=lambda x: x[1]["return"]) for run in runs]
    found = dict.fromkeys(str(record.get("kind")) for record in records)
    for k, kind in enumerate([*(x for x in _KINDS if x in found), *sorted(found - _KINDS.keys())]):
        color, marker = _KINDS.get(kind, (f"C{2 + k % 5}", "D"))
        own = [record for record in records if str(record.get("kind")) == kind]
        numbers, values = ([record[key] for record in own] for key in ("number", "return"))
        style = {"color": color, "marker": marker, "s": 16, "alpha": 0.7, "linewidths": 0}
        returns.scatter(numbers, values, label=f"{kind} (mean {np.mean(values):.3g})", **style)
        _place(places, [record["design"] for record in own], style)
    numbers, values = [k for k, _ in bests], [best["return"] for _, best in bests]
    returns.scatter(numbers, values, label="a run's best", **_BEST)
    _place(places, [best["design"] for _, best in bests], _BEST)
    returns.set(xlabel="design, in the order tried", ylabel="evaluation return")
    returns.locator_params(axis="x", integer=True)
    for axes in (returns, places):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.suptitle(title, fontsize=10)
    handles = returns.collections
    labels = [handle.get_label() for handle in handles]
    figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False)


def _place(axes: Any, designs: list[list[float]], style: dict[str, Any]) -> None:
    """Designs of two numbers are points in a plane. Others have a column for each number."""
    table = np.array(designs)
    if (size := table.shape[1]) == 2:
        axes.scatter(*table.T, **style)
        axes.set(xlabel="design[0]", ylabel="design[1]")
        return
    # Each kind has its own lane in a column, and the best ones lie over the optimised.
    lane = {"s": -0.25, "^": -0.05}.get(style["marker"], 0.2)
    axes.scatter(np.tile(np.arange(size) + lane, len(table)), table.ravel(), **style)
    axes.set(xlabel="i", ylabel="design[i]", xlim=(-0.6, size - 0.4))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=10)
