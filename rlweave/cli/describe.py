"""`rlweave describe`."""

from collections.abc import Sequence
from pathlib import Path

from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.framework import ConfigError
from rlweave.recipes.catalog import recipe_names
from rlweave.runs import describe


def main(arguments: Sequence[str]) -> None:
    if arguments and _is_folder(arguments[0]):
        if not Path(arguments[0]).is_dir():
            raise ConfigError(f"there is no config.toml in {arguments[0]}; give a run's folder")
        arguments = ["--config", *arguments]
    print(describe(parse_recipe(RecipeFlags, "describe", arguments)[0]))


def _is_folder(word: str) -> bool:
    """A recipe's name beats a folder's; ./ppo is the folder."""
    if word in recipe_names() or word.startswith("-"):
        return False
    return Path(word).exists() or Path(word).name != word
