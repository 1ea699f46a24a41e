"""Where a module that a run's files name comes from: the user, or the run. It imports none."""

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from rlweave.framework.errors import ConfigError

SWEEP, BASE = "sweep.json", "base.toml"  # a sweep's plan, and the config of each of its studies
_MARKS = ("versions.json", "run-id.txt", "metrics.jsonl", "policies/*.pt", "checkpoints/iter*.pt")


def is_run(folder: Path) -> bool:
    return any(any(folder.glob(mark)) for mark in _MARKS)


def is_elsewhere(folder: Path) -> bool:
    """Whether the working directory lies outside it."""
    return not Path.cwd().is_relative_to(folder.resolve())


def received_with(folder: Path | None) -> Path | None:
    """The folder that was handed on. A sweep's run comes with the whole sweep."""
    if folder is None:
        return None
    folder = folder.resolve()
    if re.fullmatch(r"setting-\d+", folder.parent.name):
        folder = folder.parent.parent
    elif folder.name == "best" and (folder.parent / "results.json").exists():
        folder = folder.parent
    is_one_of_several = (folder / BASE).exists() and (folder.parent / SWEEP).exists()
    return folder.parent if is_one_of_several else folder


def use_working_directory() -> None:
    """For `module:Name`. Last, so that a user's files never hide an installed package."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def make_importable(module: str) -> None:
    """Use the working directory, but only if the module is there and nowhere else."""
    first = module.partition(".")[0]
    if first not in sys.modules and find_spec(first) is None and any(places(first)):
        use_working_directory()


def doubt_of_module(module: str, received: Path | None, wanted: str) -> str | None:
    """Why importing it needs the user's trust, if it does. `wanted` is what it should hold."""
    for place in places(module):
        if came_with_a_run(place, received):
            return f"it imports {str(place)!r}, which came with a run"
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        return f"it is not {wanted}"
    return None


def require_own_module(file: Path, folder: Path | None, kind: str, name: str, target: str) -> None:
    """Refuse the recipe or policy that `file` names, if importing its `target` needs trust."""
    if why := doubt_of_module(target.partition(":")[0], received_with(folder), f"a {kind}"):
        raise ConfigError(
            f"{file} would run code that needs your trust:\n  {kind} {name!r}: {why}\n"
            "If you wrote it, or have read it, add --trust-code (in Python, trust_code=True)"
        )


def places(module: str) -> Iterator[Path]:
    """The files and folders that importing a dotted name would go through."""
    first, *rest = module.split(".")
    try:
        spec = find_spec(first) or PathFinder.find_spec(first, [os.getcwd()])
    except (ImportError, ValueError):  # no name of a module
        return
    while spec is not None:
        folders = list(spec.submodule_search_locations or ())
        file = spec.origin if spec.has_location else getattr(spec.loader_state, "filename", None)
        yield from map(Path, [*folders, *filter(None, [file])])
        spec = PathFinder.find_spec(rest.pop(0), folders) if rest and folders else None


def came_with_a_run(place: Path, received: Path | None) -> bool:
    # With its links followed, and without: a link may lead into the folder, or out of it.
    for path in (place.resolve(), place.absolute()):
        if received is not None and path.is_relative_to(received):
            return True
        if any(is_run(folder) for folder in path.parents if Path.cwd() in folder.parents):
            return True
    return False
