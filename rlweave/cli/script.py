"""`rlweave script`: a recipe's own source, its helpers and its settings, joined into one file."""

import ast
import dataclasses
import inspect
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlweave.cli import runs
from rlweave.cli.recipe_flags import RecipeFlags, parse_recipe
from rlweave.framework import ConfigError
from rlweave.framework.options import Options
from rlweave.recipes import RECIPES, RecipeConfig
from rlweave.recipes.catalog import recipe_name

Import = tuple[str, str]  # a module, and a name from it; "" for the module itself

_MAIN = """\
if __name__ == "__main__":
    tune_process(threads=CONFIG.threads)
    with build(CONFIG, RUN_DIR) as task:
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
    sys.stdout.buffer.write(script(config, folder).encode())


def script(config: RecipeConfig, folder: Path) -> str:
    """The source of a program that trains as `rlweave train` does with this config."""
    build = RECIPES[recipe_name(config)].build
    imports: set[Import] = {("pathlib", "Path"), ("rlweave", "tune_process")}
    functions = _sources(build, type(config), imports)
    settings = f"CONFIG = {_settings(config, imports)}\nRUN_DIR = Path({_literal(str(folder))})"
    about = f'"""{sys.modules[build.__module__].__doc__}"""'
    head = "\n\n".join([about, *_import_blocks(imports), settings])
    return "\n\n\n".join([head, *functions, _MAIN]) + "\n"


def _sources(build: Callable[..., Any], kind: type, imports: set[Import]) -> list[str]:
    """`build`, then every function of the recipes that it calls. Other names become imports."""
    functions, sources = [build], []
    for function in functions:  # it grows as helpers are found
        source = textwrap.dedent(inspect.getsource(function)).rstrip()
        if "." in function.__qualname__:
            source = re.sub(r"\bself\b", "config", source)
        for name in dict.fromkeys(re.findall(r"\bconfig\.(\w+)\(", source)):
            # A config's method that makes middleware is a part of the pipeline, so it is shown.
            method = getattr(kind, name)
            if "Middleware" in inspect.getsource(method).partition(":\n")[0]:
                source = source.replace(f"config.{name}()", f"{name}(config)")
                source = source.replace(f"config.{name}(", f"{name}(config, ")
                functions += [method] * (method not in functions)
        for name, value in _globals(function, source):
            if inspect.isfunction(value) and value.__module__.startswith("rlweave.recipes."):
                functions += [value] * (value not in functions)
            else:
                imports.add(_import_of(name, function))
        sources.append(source)
    return sources


def _globals(function: Any, source: str) -> list[tuple[str, Any]]:
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    names = [node.id for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset))]
    return [(name, function.__globals__[name]) for name in names if name in function.__globals__]


def _import_of(name: str, function: Any) -> Import:
    """Import `name` as the function's module does, or else from that module."""
    for node in ast.parse(inspect.getsource(sys.modules[function.__module__])).body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name.partition(".")[0]) == name:
                module = getattr(node, "module", None)
                return _public(module, ast.unparse(alias)) if module else (ast.unparse(alias), "")
    return _public(function.__module__, name)


def _public(module: str, name: str) -> Import:
    """From the package that exports it. Users keep scripts, and inner modules may move."""
    return ".".join(module.split(".")[:2]) if module.startswith("rlweave.") else module, name


def _import_blocks(imports: set[Import]) -> Iterator[str]:
    modules = sorted({module for module, _ in imports})
    for is_ours in (False, True):
        lines = []
        for module in (m for m in modules if m.startswith("rlweave") == is_ours):
            names = sorted(name for source, name in imports if source == module and name)
            line = f"from {module} import {', '.join(names)}"
            if len(line) > 100:
                line = f"from {module} import {_call('', names)}"
            lines += [f"import {module}"] * ((module, "") in imports) + [line] * bool(names)
        yield "\n".join(lines)


def _settings(options: Options, imports: set[Import]) -> str:
    """A call that makes `options`, with only the values that are not the defaults."""
    kind, keywords = type(options), []
    imports.add(_public(kind.__module__, kind.__name__))
    for field in dataclasses.fields(options):
        value, factory = getattr(options, field.name), field.default_factory
        if value != (field.default if factory is dataclasses.MISSING else factory()):
            text = _settings(value, imports) if isinstance(value, Options) else _literal(value)
            keywords.append(f"{field.name}={text}")
    return _call(kind.__name__, keywords)


def _call(name: str, arguments: Sequence[str]) -> str:
    lines = "".join(f"{argument},\n" for argument in arguments)
    return f"{name}(\n{textwrap.indent(lines, '    ')})"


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
