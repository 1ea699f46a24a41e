"""Turns the objects that Python gives into settings, and keeps the data among them in a run."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlweave.data import DatasetBuffer
from rlweave.data.arrays import as_data
from rlweave.framework import CheckpointError, ConfigError
from rlweave.framework.batch import as_arrays
from rlweave.framework.files import replacing, write_file
from rlweave.framework.given import Given, holds_data, named
from rlweave.framework.tree import flatten
from rlweave.policies import Policy, Team
from rlweave.recipes import RecipeConfig
from rlweave.recipes.config.files import CODE, GIVEN_FILES


def as_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _setting(name, value) for name, value in keywords.items()}


def _setting(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "dataset" and isinstance(value, DatasetBuffer):
        return Given(f"<arrays {_digest(value.transitions())}>", value)
    if name in ("init_from", "teacher", "opponent") and isinstance(value, Policy | Team):
        return Given(f"<policy {_digest(as_arrays(value.weights()))}>", value)
    if name in CODE and (callable(value) or hasattr(value, "collect")):
        return named(value)
    if name == "env" and hasattr(value, "step"):
        raise ConfigError(
            "env is one built environment, and a run needs several; give its class, or a "
            "function that builds one, such as `lambda: MyEnv(size=5)`"
        )
    return value


def _digest(tree: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for _, leaf in sorted(flatten(tree).items()):
        digest.update(leaf.tobytes())
    return digest.hexdigest()[:12]


def given_files(config: RecipeConfig) -> dict[str, bytes]:
    """By setting, the file that a run must keep. It is read now, as its folder may be replaced."""
    given = {name: x for name in GIVEN_FILES if isinstance(x := getattr(config, name, ""), Given)}
    return {name: _content(x.value) for name, x in given.items() if holds_data(x)}


def _content(value: Any) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        path = value if isinstance(value, Path) else Path(scratch, "file")
        if isinstance(value, DatasetBuffer):
            write_file(path, "dataset", as_data(value))
        elif isinstance(value, Policy | Team):
            write_file(path, "policy", value.snapshot())
        try:
            return path.read_bytes()
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}; copy it too") from error


def keep(files: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """Write `given_files` into the folder. Returns their paths, by setting."""
    for name, content in files.items():
        with replacing(folder / GIVEN_FILES[name]) as file:
            file.write(content)
    return {name: str(folder.absolute() / GIVEN_FILES[name]) for name in files}
