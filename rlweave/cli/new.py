"""`rlweave new`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import tyro

from rlweave.cli.flags import flags_of, parse
from rlweave.runs import (
    write_fork,
)

NewFlags = flags_of(
    write_fork,
    name=(tyro.conf.Positional[str], dataclasses.MISSING, None),
    base=(Annotated[str, tyro.conf.arg(name="from", metavar="RECIPE")], dataclasses.MISSING, None),
)


def main(arguments: Sequence[str]) -> None:
    flags = parse(NewFlags, "new", arguments)
    command, name = write_fork(flags.name, flags.base), flags.name.removesuffix(".py")
    print(f"wrote {name}.py and test_{name}.py; to train it, run: {command}")
