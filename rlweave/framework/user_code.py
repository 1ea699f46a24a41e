"""Imports a user's code by name, and reports its faults by file and line."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rlweave.framework.errors import ConfigError, RlweaveError, suggest
from rlweave.framework.origins import make_importable


def is_target(text: str) -> bool:
    """Whether it has the form `module:name`, where either part may have dots."""
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), *name.split(".")))


def is_installed(file: str | Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def import_users(module: str) -> ModuleType:
    """A module from the installation or the working directory."""
    make_importable(module)
    try:
        with located(module):
            return import_module(module)
    except ModuleNotFoundError as error:
        hint = "leave out .py" if module.endswith(".py") else "go to its folder, or install it"
        raise ConfigError(
            f"there is no module {module!r} in the working directory or the installation; {hint}"
        ) from error


def import_target(target: str) -> Any:
    """The object at `module:name`."""
    module, _, names = target.partition(":")
    found: Any = import_users(module)
    for name in names.split("."):
        if not hasattr(found, name):
            known = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigError(f"{module} has no {name!r}; {suggest(name, known)}")
        found = getattr(found, name)
    return found


@contextmanager
def located(module: str) -> Iterator[None]:
    """An exception that passes through `module`, or other code of the user's, gets its line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SyntaxError) and Path(error.filename or "").is_file():
            what = f"{type(error).__name__}: {error.msg}"
            raise ConfigError(_at(error.filename, error.lineno, error.text, what)) from error
        if (place := _users_last_frame(error, module.partition(".")[0])) is None:
            raise
        is_ours = isinstance(error, RlweaveError)
        what = str(error) if is_ours else f"{type(error).__name__}: {error}"
        if is_ours and not isinstance(error, ConfigError):  # its kind decides the exit code
            error.args = (_at(place.filename, place.lineno, place.line, what),)
            raise
        raise ConfigError(_at(place.filename, place.lineno, place.line, what)) from error


def _at(file: str | None, line: int | None, text: str | None, what: str) -> str:
    return f"{file}, line {line}: {what}" + (f"\n    {text.strip()}" if text else "")


def _users_last_frame(error: Exception, home: str) -> traceback.FrameSummary | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    summaries, found = traceback.extract_tb(error.__traceback__), None
    for frame, summary in zip(frames, summaries, strict=True):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in sys.stdlib_module_names or is_installed(summary.filename)
        is_file = not summary.filename.startswith("<")  # a dataclass's methods are in none
        if is_file and package != "rlweave" and (package == home or not is_library):
            found = summary
    return found
