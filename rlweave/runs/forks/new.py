"""A stock algorithm's own source, as one file to edit, and a test file for it."""

import inspect
import keyword
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError
from rlweave.framework.errors import suggest
from rlweave.framework.origins import places
from rlweave.policies import Learner, Policy, PolicyWrapper
from rlweave.recipes import RECIPES, Recipe
from rlweave.recipes.config.offline import DatasetOptions
from rlweave.runs.forks.assembly import Assembly, call, docstring
from rlweave.runs.forks.new_tests import tests_of


def write_fork(name: str, base: str) -> str:
    """Write NAME.py, with an algorithm's options, update and pipeline, and test_NAME.py.

    Args:
        name: The new module's name.
        base: The recipe to start from, such as pg, ppo, dqn, td3 or sac.

    Returns:
        The command that trains it.
    """
    name = name.removesuffix(".py")
    if base not in RECIPES:
        raise ConfigError(f"--from takes a stock recipe, not {base!r}; {suggest(base, forkable())}")
    recipe = RECIPES[base]
    if (policy := _sole_policy(recipe)) is None:
        raise ConfigError(
            f"{base} joins several policies or learners; start from one of "
            f"{', '.join(forkable())}, or get its pipeline by `rlweave script {base}`"
        )
    _require_free(name)
    texts = {name: fork(name, base, policy), f"test_{name}": tests_of(name, recipe, policy)}
    _write_all({Path(f"{module}.py"): text for module, text in texts.items()})
    return _command(name, recipe)


def forkable() -> list[str]:
    return [name for name, recipe in RECIPES.items() if _sole_policy(recipe)]


def _sole_policy(recipe: Recipe) -> type | None:
    """The policy class of a recipe whose pipeline names no other learner."""
    if hasattr(recipe.config, "teacher"):
        return None
    seen: list[Any] = []

    def is_pipeline(value: Any) -> bool:
        seen.append(value)
        return inspect.isfunction(value) and value.__module__.startswith("rlweave.recipes.")

    Assembly(is_pipeline).use(recipe.build)
    found = {each for each in seen if inspect.isclass(each) and issubclass(each, Learner)}
    found -= {Learner, Policy, PolicyWrapper}  # as annotations name them
    kind = found.pop() if len(found) == 1 else None
    return kind if kind and issubclass(kind, Policy) else None


def fork(name: str, base: str, policy: type) -> str:
    """The source of a module whose `recipe` trains as `base` does."""
    recipe = RECIPES[base]
    # Where a base class takes the optimiser's steps, the update is not whole without it.
    bases = policy.__mro__[1 : policy.__mro__.index(Policy)]
    stepping = [each for each in bases if ".minimize(" in inspect.getsource(each)]
    homes = {each.__module__ for each in (policy, *stepping, recipe.build)}
    configs = [each.config for each in RECIPES.values()]  # they name the policy's options

    def is_shown(value: Any) -> bool:
        home = value.__module__
        if home in homes or value in configs:
            return True
        if home.startswith("rlweave.recipes.") and inspect.isfunction(value):
            return "trainer(" in inspect.getsource(value)
        return home.startswith("rlweave.policies.") and value.__name__.endswith("_loss")

    file = Assembly(is_shown)
    for part in (policy, recipe.config, recipe.build):
        file.use(part)
    for each in ("RECIPES", "Recipe"):
        file.import_name("rlweave.recipes", each)
    about = (
        f"{sys.modules[policy.__module__].__doc__}\n\nA fork of rlweave's `{base}`. "
        f"{policy.__name__}.update is the algorithm, and `build` the pipeline.\n"
        f"Each field of the options and the config is a flag.\n\n    {_command(name, recipe)}\n"
    )
    arguments = [recipe.config.__name__, recipe.build.__name__]
    arguments += [f'example_env="{recipe.example_env}"', f'presets=RECIPES["{base}"].presets']
    end = (
        '# For a preset of your own, add to these: | {"MyEnv-v0": {"batch_size": 64}}\n'
        f"recipe = {call('Recipe', arguments)}"
    )
    return "\n\n\n".join([_head(about, file), *file.definitions()[1:], end]) + "\n"


def _head(about: str, file: Assembly) -> str:
    """Up to the first definition. Imports have two empty lines only before a class or function."""
    first = file.definitions()[0]
    gap = "\n\n\n" if re.match(r"(#.*\n)*(@|def |class )", first) else "\n\n"
    return f"{docstring(about)}\n\n{file.imports()}{gap}{first}"


def _command(name: str, recipe: Recipe) -> str:
    dataset = " --dataset DIR" * issubclass(recipe.config, DatasetOptions)
    return f"rlweave train {name}:recipe --env {recipe.example_env}{dataset}"


def _require_free(name: str) -> None:
    if not re.fullmatch(r"(?!__)[A-Za-z_]\w*", name, re.ASCII) or keyword.iskeyword(name):
        raise ConfigError(
            f"{name!r} cannot be imported; give a name of letters, digits and _, such as my_sac"
        )
    for module in (name, f"test_{name}"):
        if (file := Path(f"{module}.py")).exists() or file.is_symlink():
            raise ConfigError(f"{file} exists already; choose another name, or move it away")
        if module in sys.stdlib_module_names:
            raise ConfigError(f"Python has a module called {module}; choose another name")
        for place in places(module):
            raise ConfigError(f"`import {module}` already finds {place}; choose another name")


def _write_all(texts: dict[Path, str]) -> None:
    """All of them or none, and never over another file."""
    try:
        with ExitStack() as undo:
            for path, text in texts.items():
                with path.open("x", encoding="utf-8") as file:
                    undo.callback(path.unlink)
                    file.write(text)
            undo.pop_all()
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; run this in a folder that you can write to"
        ) from error
