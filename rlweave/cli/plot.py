"""`rlweave plot`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import tyro

from rlweave.cli.flags import flags_of, keywords_for, parse
from rlweave.runs import (
    plot,
)

PlotFlags = flags_of(
    plot,
    dirs=(tyro.conf.Positional[tuple[str, ...]], dataclasses.MISSING, None),
    output=(Path, Path("curves.png"), None),
)


def main(arguments: Sequence[str]) -> None:
    flags = parse(PlotFlags, "plot", arguments)
    figure = plot(*flags.dirs, **keywords_for(plot, flags))
    print(f"wrote {flags.output}: {figure.get_label()}")
