"""`rlweave script`: a recipe's own source, its helpers and its settings, joined into one file."""

import dataclasses
import inspect
import math
import re
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlweave.cli import runs
from rlweave.cli.assembly import Assembly, call, docstring
from rlweave.cli.recipe_flags import RecipeFlags, about_recipe, parse_recipe
from rlweave.framework import ConfigError
from rlweave.framework.options import Options
from rlweave.recipes import RecipeConfig
from rlweave.recipes.catalog import declared_class, find_recipe, recipe_name
from rlweave.recipes.config.files import with_compile_decided

_MAIN = """\
if __name__ == "__main__":
    tune_process(threads=CONFIG.threads)
    with {build}(CONFIG, RUN_DIR) as task:
        task.run(max_env_steps=CONFIG.max_env_steps, max_train_iters=CONFIG.max_train_iters)"""


@dataclass(frozen=True, kw_only=True)
class ScriptFlags(RecipeFlags):
    run_dir: Path | None = None
    """Where the script saves its run; by default a folder under runs/."""


def main(arguments: Sequence[str]) -> None:
    config, flags = parse_recipe(ScriptFlags, "script", arguments, needs_env=False)
    runs.describe(config)  # refuses settings that cannot be built
    folder = flags.run_dir or Path("runs") / f"{runs.run_name(config)}-script"
    # Python reads source as UTF-8, whatever the terminal's encoding is.
    sys.stdout.buffer.write(script(with_compile_decided(config), folder).encode())


def script(config: RecipeConfig, folder: Path) -> str:
    """The source of a program that trains as `rlweave train` does with this config."""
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
    settings = f"CONFIG = {_settings(config, file)}\nRUN_DIR = Path({_literal(str(folder))})"
    head = "\n\n".join([docstring(about_recipe(name)), file.imports(), settings])
    return "\n\n\n".join([head, *file.definitions(), _MAIN.format(build=build.__name__)]) + "\n"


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
