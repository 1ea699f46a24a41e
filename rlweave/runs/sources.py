"""A run's record of its recipe's source. It is text to read and compare, and is never run."""

import ast
import hashlib
import inspect
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from rlweave.framework import CheckpointError, RlweaveWarning
from rlweave.framework.files import replacing
from rlweave.framework.given import Given
from rlweave.framework.user_code import is_installed, is_target
from rlweave.recipes import RecipeConfig
from rlweave.recipes.catalog import recipe_name, recipe_target
from rlweave.recipes.config.files import CODE

_GIVEN = [f"given-{name}" for name in CODE]  # as if they were modules
RECORDS = "source/*.py.*txt"  # MODULE.py.txt, then MODULE.py.2.txt after a change, and so on


def of_recipe(config: RecipeConfig) -> dict[str, str]:
    """By module: the recipe's, and those that it imports from its own package or folder.

    rlweave's own are left out, as its version stands for them. An environment's class and an
    `edit` are recorded alone.
    """
    target = recipe_target(recipe_name(config))
    modules = [sys.modules[target.partition(":")[0]]] if target else []
    texts = {f"given-{name}": x for name in CODE if (x := _source_of(getattr(config, name, None)))}
    for module in modules:  # it grows as imports are found
        try:
            texts[module.__name__] = text = inspect.getsource(module)
            tree = ast.parse(text)
        except (OSError, TypeError, SyntaxError):  # it has no source, or is being edited
            continue
        for other in filter(None, map(sys.modules.get, _imported(tree, module))):
            if other not in modules and _is_beside(other, modules[0]):
                modules.append(other)
    return texts


def _source_of(setting: str | None) -> str:
    """Of the class or function that it names. A notebook keeps only that of functions."""
    if isinstance(setting, Given):
        code = setting.value
    elif setting and is_target(setting) and (module := sys.modules.get(setting.split(":")[0])):
        code = getattr(module, setting.split(":")[1], None)
    else:
        return ""
    methods = filter(inspect.isfunction, vars(code).values()) if inspect.isclass(code) else ()
    for parts in ([code], methods):
        with suppress(OSError, TypeError):
            return "\n".join(map(inspect.getsource, parts))
    return ""


def _imported(tree: ast.Module, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            home = resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


def _is_beside(module: ModuleType, home: ModuleType) -> bool:
    package, own = (each.__name__.partition(".")[0] for each in (module, home))
    if package == "rlweave" or not getattr(module, "__file__", None):
        return False
    return package == own or (_root(module) == _root(home) and not is_installed(_root(home)))


def _root(module: ModuleType) -> Path:
    """The folder on `sys.path` that it was found in."""
    file = Path(module.__file__ or "").absolute()
    depth = module.__name__.count(".") + (file.stem == "__init__")
    return file.parents[min(depth, len(file.parents) - 1)]


def record(config: RecipeConfig, folder: Path) -> None:
    write(of_recipe(config), folder)


def write(texts: dict[str, str], folder: Path) -> None:
    """Add each text that differs from its module's latest record. None is ever replaced."""
    latest = _latest(folder)
    for module, text in texts.items():
        number, path = latest.get(module, (0, None))
        if path is None or _read(path) != text:
            ending = f"{number + 1}.txt" if number else "txt"
            with replacing(folder / "source" / f"{module}.py.{ending}") as file:
                file.write(text.encode())


def change_since(folder: Path) -> str | None:
    """What to say if a module that is in use is not as the run last trained with it."""
    for name, (_, path) in _latest(folder).items():
        with suppress(KeyError, OSError, TypeError):  # it is not in use, or has no source
            if inspect.getsource(module := sys.modules[name]) != _read(path):
                diff = shlex.join(["diff", str(path), str(module.__file__)])
                return (
                    f"{module.__file__} has changed since {folder} last trained, and the new code "
                    f"is used; to see how, run: {diff}"
                )
    return None


def warn_if_changed(folder: Path) -> None:
    if message := change_since(folder):
        warnings.warn(message, RlweaveWarning, stacklevel=2)


def warn_if_given_changed(config: RecipeConfig, folder: Path) -> None:
    for name, (_, path) in _latest(folder).items():
        setting = getattr(config, name.removeprefix("given-")) if name in _GIVEN else None
        if _source_of(setting) not in ("", _read(path) if setting else ""):
            message = f"{setting} has changed since {folder} last trained with {path}"
            warnings.warn(f"{message}, and the new code is used", RlweaveWarning, stacklevel=2)


def checksum(folder: Path) -> dict[str, str]:
    """As a setting that tells runs of different code apart; empty for a run with no record."""
    texts = [_read(path) for _, _, path in _records(folder)]
    return {"source": hashlib.sha256("\0".join(texts).encode()).hexdigest()[:6]} if texts else {}


def _records(folder: Path) -> list[tuple[str, int, Path]]:
    found = ((re.fullmatch(r"(.+)\.py(?:\.(\d+))?\.txt", x.name), x) for x in folder.glob(RECORDS))
    return sorted((m[1], int(m[2] or 1), path) for m, path in found if m and path.is_file())


def _latest(folder: Path) -> dict[str, tuple[int, Path]]:
    return {module: (number, path) for module, number, path in _records(folder)}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
