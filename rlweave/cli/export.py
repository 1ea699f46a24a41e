"""`rlweave export`."""

from collections.abc import Sequence

from rlweave.cli.flags import RUN, TRUST, flags_of, keywords_for, parse
from rlweave.runs import (
    Run,
)

ExportFlags = flags_of(Run.export, dir=RUN, trust_code=TRUST)


def main(arguments: Sequence[str]) -> None:
    flags = parse(ExportFlags, "export", arguments)
    print(Run(flags.dir, flags.trust_code).export(**keywords_for(Run.export, flags)))
