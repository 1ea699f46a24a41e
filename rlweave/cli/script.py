"""`rlweave script`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.runs import (
    describe,
    script,
)


@dataclass(frozen=True, kw_only=True)
class ScriptFlags(RecipeFlags):
    run_dir: Path | None = None
    """Where the script saves its run; by default a folder under runs/."""


def main(arguments: Sequence[str]) -> None:
    config, flags = parse_recipe(ScriptFlags, "script", arguments)
    describe(config)  # refuses settings that cannot be built
    # Python reads source as UTF-8, whatever the terminal's encoding is.
    sys.stdout.buffer.write(script(config, flags.run_dir).encode())
