"""A recipe's own source, its helpers and its settings, joined into one file."""

import dataclasses
import inspect
import math
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError
from rlweave.framework.given import is_only_a_name
from rlweave.framework.options import Options
from rlweave.framework.process import process_restored
from rlweave.recipes import RecipeConfig
from rlweave.recipes.catalog import about_recipe, declared_class, find_recipe, recipe_name
from rlweave.recipes.config.files import with_compile_decided
from rlweave.runs import building, folders
from rlweave.runs.folders import PathLike
from rlweave.runs.forks.assembly import Assembly, call, docstring

_MAIN = """\
if __name__ == "__main__":
    tune_process(threads=CONFIG.threads)
    with {build}(CONFIG, RUN_DIR) as task:
{edit}\
        task.run(max_env_steps=CONFIG.max_env_steps, max_train_iters=CONFIG.max_train_iters)"""


@process_restored()
def script(config: RecipeConfig, run_dir: PathLike | None = None) -> str:
    """The source of a program that trains as `train` does with this `config`.

    It saves its run in `run_dir`, which is by default a folder under runs/.
    """
    for setting in (name for name, value in vars(config).items() if is_only_a_name(value)):
        raise ConfigError(f"a script cannot name this {setting}; give a path, or module:name")
    config = with_compile_decided(config)
    folder = run_dir or Path("runs") / f"{folders.run_name(config)}-script"
    name = recipe_name(config)
    build = find_recipe(name).build

    def is_pipeline(value: Any) -> bool:
        home = value.__module__
        return inspect.isfunction(value) and (
            home == build.__module__ or home.startswith("rlweave.recipes.")
        )

    file: Assembly = Assembly(is_pipeline, lambda source: _with_methods(source, config, file))
    file.use(build)
    file.import_name("pathlib", "Path")
    file.import_name("rlweave", "tune_process")
    settings = f"CONFIG = {_settings(config, file)}\nRUN_DIR = Path({_literal(os.fspath(folder))})"
    if edit := building.edit_of(config):
        file.use(edit)
    main = _MAIN.format(
        build=build.__name__, edit=f"        {edit.__name__}(task)\n" if edit else ""
    )
    head = "\n\n".join([docstring(about_recipe(name)), file.imports(), settings])
    return "\n\n\n".join([head, *file.definitions(), main]) + "\n"


def _with_methods(source: str, config: RecipeConfig, file: Assembly) -> str:
    """A config's method that makes middleware is a part of the pipeline, so it is shown too."""
    for name in dict.fromkeys(re.findall(r"\bconfig\.(\w+)\(", source)):
        if not inspect.isfunction(method := getattr(type(config), name, None)):
            continue
        text = textwrap.dedent(inspect.getsource(method)).rstrip()
        if "Middleware" in text.partition(":\n")[0] and "super()" not in text:
            source = source.replace(f"config.{name}()", f"{name}(config)")
            source = source.replace(f"config.{name}(", f"{name}(config, ")
            function = re.sub(r"\bself\b", "config", text)
            file.copy(sys.modules[method.__module__], method.__code__.co_firstlineno, function)
    return source


def _settings(options: Options, file: Assembly) -> str:
    """A call that makes `options`, with only the values that are not the defaults."""
    kind, keywords = type(options), []
    file.use(declared_class(kind))
    for field in dataclasses.fields(options):
        value, factory = getattr(options, field.name), field.default_factory
        if value != (field.default if factory is dataclasses.MISSING else factory()):
            text = _settings(value, file) if isinstance(value, Options) else _literal(value)
            keywords.append(f"{field.name}={text}")
    return call(kind.__name__, keywords)


def _literal(value: Any) -> str:
    match value:
        case str():  # repr escapes everything; the quotes are only for looks
            return repr(value) if {'"', "'"} & set(value) else f'"{repr(value)[1:-1]}"'
        case bool() | None:
            return repr(value)
        case int():
            return f"{value:_}"
        case float():
            return repr(value) if math.isfinite(value) else f'float("{value}")'
        case dict():
            return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case tuple():
            return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    raise ConfigError(f"a script cannot hold the {type(value).__name__} {value}; put it in quotes")
