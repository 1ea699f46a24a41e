"""`rlweave sweep`."""

import itertools
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Annotated

import tyro

from rlweave.cli.flags import flag_of, flags_of, keywords_for
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.runs import (
    sweep,
)

_Words = Annotated[
    tuple[tuple[str, ...], ...],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(metavar="KEY=VALUES [...]"),
]
_SEARCH = "What to vary: batch-size=64,128 or epochs=2..20 or policy.learning-rate=1e-4..1e-2:log."
SweepFlags = flags_of(
    sweep,
    RecipeFlags,
    search=(_Words, (), _SEARCH),
    json=(bool, False, "Print the results as one JSON object, and the tables on standard error."),
)


def main(arguments: Sequence[str]) -> None:
    parsed = [parse_recipe(SweepFlags, "sweep", line) for line in _lines(arguments)]
    configs, flags = [config for config, _ in parsed], parsed[0][1]
    keywords = keywords_for(sweep, flags)
    keywords["search"] = [word for words in flags.search for word in words]
    with redirect_stdout(sys.stderr) if flags.json else nullcontext():
        results = sweep(configs, **keywords)
    if flags.json:
        print(json.dumps(results))


def _lines(arguments: Sequence[str]) -> list[list[str]]:
    """The command line once for each recipe on each environment."""
    recipes = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    envs: list[str] = []
    others, is_env = [], False
    for word in arguments[len(recipes) :]:
        is_env = flag_of(word) == "--env" or (is_env and not word.startswith("-"))
        if not is_env:
            others.append(word)
        elif word != "--env":
            envs.append(word.removeprefix("--env="))
    firsts = [[recipe] for recipe in recipes] or [[]]
    lasts = [[f"--env={env}"] for env in envs] or [["--env"] * ("--env" in arguments)]
    return [[*first, *others, *last] for first in firsts for last in lasts]
