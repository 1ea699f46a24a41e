"""`rlweave sweep`: many seeds, and a search over config values."""

from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    # Late, because each of Tune's trial processes imports this package, and needs no torch.
    from rlweave.cli.sweep import command

    command.main(arguments)
