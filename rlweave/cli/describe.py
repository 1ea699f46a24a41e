"""`rlweave describe`."""

from collections.abc import Sequence
from pathlib import Path

from rlweave.cli import runs
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.recipes.catalog import recipe_names


def main(arguments: Sequence[str]) -> None:
    if is_folder := bool(arguments) and _is_folder(arguments[0]):
        arguments = ["--config", str(runs.config_path(Path(arguments[0]))), *arguments[1:]]
    config, _ = parse_recipe(
        RecipeFlags, "describe", arguments, needs_env=False, is_folder=is_folder
    )
    print(runs.describe(config))


def _is_folder(word: str) -> bool:
    """A recipe's name beats a folder's; ./ppo is the folder."""
    if word in recipe_names() or word.startswith("-"):
        return False
    return Path(word).exists() or Path(word).name != word
