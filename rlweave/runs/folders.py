"""Run folders, and the configs that they hold."""

import itertools
import json
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from rlweave.data.datasets import find_dataset
from rlweave.framework import (
    CheckpointError,
    ConfigError,
)
from rlweave.framework.files import replacing
from rlweave.framework.given import Given, holds_data, is_name_of, is_only_a_name
from rlweave.framework.origins import is_run
from rlweave.framework.user_code import is_target
from rlweave.policies.core.loading import read_snapshot
from rlweave.policies.core.options import ALL
from rlweave.policies.stock import run_folder_of
from rlweave.recipes import (
    RecipeConfig,
    RunConfig,
    load_config,
)
from rlweave.recipes.catalog import recipe_name
from rlweave.recipes.config.files import CODE, CONFIG, require_own_recipe, with_compile_decided
from rlweave.recipes.config.offline import DatasetOptions
from rlweave.recipes.config.toml import read_toml
from rlweave.runs.given import as_settings
from rlweave.runs.trust import require_trust

VERSIONS = "versions.json"
PathLike = str | os.PathLike[str]
_LIBRARIES = (
    "rlweave",
    "torch",
    "numpy",
    "gymnasium",
    "mujoco",
    "Box2D",
    "ale-py",
    "envpool",
    "pettingzoo",
    "mpe2",
)


@dataclass(frozen=True, repr=False)
class Folder:
    """A run's folder, or one policy's file, with what its user has given in order to open it."""

    path: Path
    trust_code: bool = False
    given: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for settings in `CODE`

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> RecipeConfig:
        """The run's settings, from its `config.toml`."""
        return with_given(stored_config(home_of(self.path), trust_code=self.trust_code), self.given)


def with_given(config: RecipeConfig, given: Mapping[str, Any]) -> RecipeConfig:
    """The config, with the code that its settings name."""
    for name, code in given.items():
        stored: Any = getattr(config, name, None)
        if isinstance(code, str) or not is_name_of(stored, code):
            fix = "give that class or function" if is_only_a_name(stored) else f"leave out {name}="
            raise ConfigError(f"the run's {name} is {stored}, and not {code!r}; {fix}")
        config = config.merged({name: Given(stored, code)})
    return config


def given_in(config: RecipeConfig) -> dict[str, Any]:
    return {
        name: x.value
        for name in CODE
        if isinstance(x := getattr(config, name, None), Given) and not holds_data(x)
    }


def config_path(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise ConfigError(
            f"there is no {CONFIG} in {folder}; give a folder that `rlweave train` made"
        )
    return folder / CONFIG


def stored_config(folder: Path, *, trust_code: bool) -> RecipeConfig:
    """Only to read. Before anything is built from it, call `require_trust`."""
    file = config_path(folder)
    if not trust_code:
        require_own_recipe(file, is_runs=True)
    config = load_config(file, trust_code=True)
    is_old = config.vector == "tensor" and read_toml(file).get("format", 3) < 3
    return config.merged(_keys_of_format_2(config, folder)) if is_old else config


def _keys_of_format_2(config: RecipeConfig, folder: Path) -> dict[str, Any]:
    """A simulator's groups were shared out by another rule, which only the policy's file shows."""
    changes: dict[str, Any] = {}
    with suppress(CheckpointError):  # then there is nothing to keep
        snapshot = read_snapshot(folder)
        held = snapshot.get("inner", snapshot).get("options", {})
        for name, part in vars(config).items():
            own = held if name == "policy" else {}
            names = [x for x in ("actor_keys", "critic_keys") if hasattr(part, x)]
            if names and snapshot["observation_space"]["kind"] == "Dict":
                changes[name] = {x: own.get(x) or (ALL,) for x in names}
    return changes


def home_of(path: Path) -> Path:
    """The run that a policy's file is in, or else the path itself."""
    return run_folder_of(path) or path


def playing_config(run: Folder, device: str | None = None, **changes: Any) -> RecipeConfig:
    """Where a run's policy is played: in its own environment, with these changes."""
    stored = run.config if (home_of(run.path) / CONFIG).is_file() else None
    if changes.get("env") is None and stored is None:
        changes["env"] = run.given.get("env")
    if stored is None and changes["env"] is None:
        raise ConfigError(f"{run.path} has no {CONFIG} to name its environment; add --env ID")
    start = stored or RunConfig(env="")
    config = start.merged(as_settings({k: x for k, x in changes.items() if x is not None}))
    is_bundled = not is_users(config.env)  # a simulator of the user's may need the run's device
    config = config.merged({"device": device or ("cpu" if is_bundled else config.device)})
    folder = run.path.absolute().parent.parent if run.path.is_file() else run.path
    is_a_runs = stored is not None or is_run(folder)
    require_trust(config, start, folder if is_a_runs else None, is_trusted=run.trust_code)
    return config


def is_users(env: str) -> bool:
    return ":" in env or is_only_a_name(env)


def anchored(config: RecipeConfig) -> RecipeConfig:
    """With whole paths and `compile` decided, so that the run resumes alike from anywhere."""
    config = with_compile_decided(config)
    is_saved = config.opponent not in (None, "random", "self") and not is_target(
        config.opponent or ""
    )
    for name in ("init_from", "teacher", *["opponent"] * is_saved):
        if (path := getattr(config, name, None)) is not None and not is_only_a_name(path):
            config = config.merged({name: str(Path(path).absolute())})
    if not isinstance(config, DatasetOptions) or config.dataset is None:
        return config
    if is_only_a_name(config.dataset):
        return config
    return config.merged({"dataset": str(find_dataset(config.dataset))})


def run_name(config: RecipeConfig) -> str:
    words = recipe_name(config).removesuffix(":recipe"), config.env, f"seed{config.seed}"
    return "-".join(re.sub(r"[^\w.-]+", "-", word.strip("<>")) for word in words if word)


def default_folder(config: RecipeConfig, stem: str | None = None) -> Path:
    """Make a new folder under runs/. Jobs that start together get different ones."""
    stem = stem or run_name(config)
    for number in itertools.count(1):
        folder = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"cannot make {folder}: {error.strerror}; give --run-dir") from error
        break
    return folder


def library_versions() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def learners_of(folder: Path) -> int:
    """How many trained the run."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return int(json.loads((folder / VERSIONS).read_bytes())["learners"])
    return 1


def save_versions(folder: Path, learners: int = 1) -> None:
    record = library_versions() | ({"learners": learners} if learners > 1 else {})
    with replacing(folder / VERSIONS) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")
