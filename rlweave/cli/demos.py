"""`rlweave demos`."""

from collections.abc import Sequence

from rlweave.cli.flags import RUN, TRUST, flags_of, keywords_for, parse
from rlweave.framework import tune_process
from rlweave.runs import (
    Run,
)

DemosFlags = flags_of(Run.demos, dir=RUN, trust_code=TRUST)


def main(arguments: Sequence[str]) -> None:
    flags = parse(DemosFlags, "demos", arguments)
    tune_process()
    Run(flags.dir, flags.trust_code).demos(**keywords_for(Run.demos, flags))
