"""`rlweave compare`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import tyro

from rlweave.cli.flags import flags_of, keywords_for, parse
from rlweave.framework import tune_process
from rlweave.runs import (
    compare,
)

CompareFlags = flags_of(
    compare,
    dirs=(tyro.conf.Positional[tuple[str, ...]], dataclasses.MISSING, None),
    scale=(tuple[str, ...], (), None),
    output=(Path, Path("compare.png"), None),
    json=(bool, False, "Print one JSON object, with every run's score, in place of the tables."),
)


def main(arguments: Sequence[str]) -> None:
    flags = parse(CompareFlags, "compare", arguments)
    tune_process()
    result = compare(*flags.dirs, **keywords_for(compare, flags))
    files = ", ".join(str(path) for path in (flags.output, flags.csv, flags.latex) if path)
    print(
        json.dumps(result) if flags.json else f"{result}" + f"\nwrote {files}" * (not flags.games)
    )
