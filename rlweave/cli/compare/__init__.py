"""`rlweave compare`: groups of runs against each other, as a paper reports them."""

from rlweave.cli.compare.command import CompareFlags, main

__all__ = ["CompareFlags", "main"]
