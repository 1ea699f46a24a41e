"""A comparison as text, JSON, CSV and LaTeX. In each, users' names stay text."""

import csv as csv_module
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlweave.runs.comparison.analysis import Comparison, Estimate, Group

Rows = list[list[str]]
_TEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    **{char: f"{{{char}}}" for char in "[]*-'\""},  # no argument of \\, and no ligature
}


def printable(name: str) -> str:
    """With its line breaks and terminal codes spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def _runs(group: Group) -> int:
    return sum(map(len, group.scores))


def _tables(result: Comparison, name: Callable[[str], str], math_: str = "{}") -> list[Rows]:
    largest = max(abs(x) for group in result.groups for x in np.concatenate(group.scores))
    places = 3 if result.scales else max(2 - math.floor(math.log10(largest or 1)), 1)

    def figures(estimate: Estimate, places: int) -> list[str]:
        value, *ends = (
            math_.format(f"{x:.{places}f}") for x in (estimate.value, *(estimate.interval or ()))
        )
        return [value, " to ".join(ends) or "-"]

    groups = [[name("group"), "runs", "IQM", name("95% interval")]]
    groups += [[name(x.name), str(_runs(x)), *figures(x.iqm, places)] for x in result.groups]
    pairs = [["group", "against", "P(improvement)", name("95% interval"), "verdict"]]
    pairs += [[name(x.name), name(x.other), *figures(x.chance, 2), x.verdict] for x in result.pairs]
    return [groups, pairs] if result.pairs else [groups]


def _alignment(rows: Rows) -> str:
    return "lrrr" if len(rows[0]) == 4 else "llrrl"


def aligned(rows: Rows, sides: str) -> str:
    """`sides` has an l or an r for each column."""
    pads = [str.ljust if side == "l" else str.rjust for side in sides]
    columns = list(zip(pads, (max(map(len, x)) for x in zip(*rows, strict=True)), strict=True))
    lines = (
        "  ".join(pad(cell, width) for cell, (pad, width) in zip(row, columns, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def text(result: Comparison, episodes: int) -> str:
    kind = "normalised returns" if result.scales else "returns"
    tasks = ", ".join(result.tasks)
    parts = [printable(f"{kind} of final policies on {tasks}, over {episodes:,} new episodes each")]
    parts += [aligned(rows, _alignment(rows)) for rows in _tables(result, printable)]
    notes = "\n".join(f"note: {printable(note)}" for note in result.notes)
    return "\n\n".join(filter(None, [*parts, notes])) + "\n"


def tex(result: Comparison) -> str:
    def escaped(name: str) -> str:
        return "".join(_TEX.get(char, char) for char in printable(name))

    lines = [r"% Needs \usepackage{booktabs}."]
    lines += [f"% Note: {escaped(note)}" for note in result.notes]
    for rows in _tables(result, escaped, "${}$"):
        head, *body = (f"{' & '.join(row)} \\\\" for row in rows)
        lines += [rf"\begin{{tabular}}{{{_alignment(rows)}}}", r"\toprule", head, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def csv(result: Comparison) -> str:
    def cell(name: str) -> str:
        """A spreadsheet would take these for the start of a formula."""
        return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)

    def figures(estimate: Estimate) -> Sequence[Any]:
        return estimate.value, *(estimate.interval or ("", ""))

    writer = csv_module.writer(output := io.StringIO())
    writer.writerow(["measure", "group", "against", "value", "low", "high", "runs"])
    for group in result.groups:
        writer.writerow(["iqm", cell(group.name), "", *figures(group.iqm), _runs(group)])
    for pair in result.pairs:
        writer.writerow(
            ["improvement", cell(pair.name), cell(pair.other), *figures(pair.chance), ""]
        )
    return output.getvalue()


def data(result: Comparison, episodes: int) -> dict[str, Any]:
    groups = [
        {"name": group.name, "iqm": group.iqm.value, "interval": group.iqm.interval}
        | {
            "runs": [
                {"env": task, "seed": x.seed, "folder": str(x.run.folder), "return": x.score}
                | {"budget": x.budget, "unit": x.unit, "is_finished": not x.run.shortfall}
                for task, entries in group.entries.items()
                for x in entries
            ]
        }
        for group in result.groups
    ]
    pairs = [
        {"group": pair.name, "against": pair.other, "probability": pair.chance.value}
        | {"interval": pair.chance.interval, "verdict": pair.verdict}
        for pair in result.pairs
    ]
    about = {"format": 1, "episodes": episodes, "envs": result.tasks, "scales": result.scales}
    return about | {"groups": groups, "improvement": pairs, "notes": result.notes}
