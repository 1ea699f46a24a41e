"""`rlweave describe`."""

from collections.abc import Sequence
from pathlib import Path

from rlweave.cli import runs
from rlweave.cli.flags import RecipeFlags, parse_recipe
from rlweave.recipes import RECIPES


def main(arguments: Sequence[str]) -> None:
    if arguments and _is_folder(arguments[0]):
        arguments = ["--config", str(runs.config_path(Path(arguments[0]))), *arguments[1:]]
    config, _ = parse_recipe(RecipeFlags, "describe", arguments, needs_env=False)
    print(runs.describe(config))


def _is_folder(word: str) -> bool:
    """A recipe's name beats a folder's; ./ppo is the folder."""
    if word in RECIPES or word.startswith("-"):
        return False
    return Path(word).exists() or Path(word).name != word
