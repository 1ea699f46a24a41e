"""`rlweave train`."""

from collections.abc import Sequence

from rlweave.cli.flags import flags_of, keywords_for
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.framework import tune_process
from rlweave.runs import (
    train,
)

TrainFlags = flags_of(train, RecipeFlags)


def main(arguments: Sequence[str]) -> None:
    config, flags = parse_recipe(TrainFlags, "train", arguments)
    tune_process()
    train(config, **keywords_for(train, flags))
