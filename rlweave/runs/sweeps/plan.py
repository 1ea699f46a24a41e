"""What a sweep is to train, and the record of that in its folder, from which it resumes."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from rlweave.framework import ConfigError
from rlweave.framework.files import replacing
from rlweave.framework.options import NonNegative, Options, Positive, Range, check
from rlweave.framework.origins import SWEEP
from rlweave.recipes import RecipeConfig
from rlweave.runs.sweeps.space import Choices, Space, read_space, size

Many = Annotated[int, Range("between 1 and 1,000", 1, 1_000)]
_USUAL_SETTINGS = 20


@dataclass(frozen=True, kw_only=True)
class Plan(Options):
    """The sweep's flags. It has a study for each recipe on each environment."""

    studies: tuple[str, ...] = (".",)  # their folders
    search: tuple[str, ...] = ()
    seeds: Many = 5
    settings: Many | None = None
    early_stopping: bool | None = None  # by default, where a search chooses the settings
    cpus: Many | None = None
    cpus_per_run: Positive | None = None
    gpus_per_run: NonNegative | None = None
    parallel_settings: Many | None = None

    def space(self, config: RecipeConfig) -> Space:
        return read_space(self.search, config)

    def count(self, space: Space) -> int:
        """How many settings to try."""
        if not space and self.settings not in (None, 1):
            raise ConfigError("--settings needs something to vary; add --search, or use --seeds N")
        if self.settings is None and _is_listed(space):
            return check("the number of combinations (or else --settings)", size(space), Many)
        return int(min(self.settings or _USUAL_SETTINGS, size(space)))

    def is_grid(self, space: Space) -> bool:
        """Whether it tries every combination of listed values, so that nothing is to choose."""
        return _is_listed(space) and self.count(space) == size(space)

    def stops_early(self, space: Space, config: RecipeConfig) -> bool:
        is_asked = not self.is_grid(space) if self.early_stopping is None else self.early_stopping
        return is_asked and any(config.limits().values()) and self.count(space) > 1

    def save(self, folder: Path) -> None:
        write_json(folder / SWEEP, {"format": 1, **self.to_dict()})

    @classmethod
    def load(cls, folder: Path) -> Self:
        values = read_json(folder / SWEEP)
        try:
            if (version := values.pop("format", 1)) != 1:
                raise ConfigError(f"it has format {version}; upgrade rlweave")
            plan = cls().merged(values)
            for name in plan.studies or [""]:
                if name == ".." or not re.fullmatch(r"[\w.-]+", name):
                    raise ConfigError(f"{name!r} is not the name of a folder in the sweep")
        except ConfigError as error:
            raise ConfigError(f"{folder / SWEEP}: {error}") from error
        return plan


def _is_listed(space: Space) -> bool:
    return all(isinstance(part, Choices) for part in space.values())


def write_json(path: Path, values: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(values, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        values = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise ConfigError(f"cannot read {path}: it is not a JSON object")
    return values
