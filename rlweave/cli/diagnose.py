"""`rlweave diagnose`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlweave.cli.flags import parse
from rlweave.runs import diagnose, why_unjudged


@dataclass(frozen=True)
class DiagnoseFlags:
    """List what looks wrong in a run's log, with the likely cause and what to try."""

    dir: tyro.conf.Positional[Path]
    """A run's folder, or that of a pipeline's logger."""
    json: bool = False
    """Print the findings as a JSON list."""


def main(arguments: Sequence[str]) -> None:
    flags = parse(DiagnoseFlags, "diagnose", arguments)
    findings = diagnose(flags.dir)
    if why := why_unjudged(flags.dir):
        print(why, file=sys.stderr)
    elif not (findings or flags.json):
        print(f"nothing looks wrong in the log of {flags.dir}")
    if flags.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    elif findings:
        print(*findings, sep="\n\n")
