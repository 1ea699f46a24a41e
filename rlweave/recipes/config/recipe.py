"""What a recipe is, whether it is ours or a user's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError, Task
from rlweave.recipes.config.run import RecipeConfig


@dataclass(frozen=True)
class Recipe:
    """A pipeline that the commands take, by the name `module:name`.

    Attributes:
        config: Its settings, which become flags: a dataclass that extends `RunConfig`,
            `OffPolicyConfig` or `OfflineConfig`.
        build: `build(config, run_dir)` returns the Task, and writes nothing.
        example_env: A small environment that it can train on.
        presets: Values that override the config's defaults, by environment id (which may hold a
            `*`) or by a name of their own.
    """

    config: type[RecipeConfig]
    build: Callable[[Any, Path], Task[Any]]
    example_env: str
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False, repr=False)

    def __post_init__(self) -> None:
        is_config = isinstance(self.config, type) and issubclass(self.config, RecipeConfig)
        if not (is_config and hasattr(self.config, "unit")):
            raise ConfigError(
                "a recipe's config is a class that extends RunConfig, OffPolicyConfig or "
                f"OfflineConfig, not {self.config!r}"
            )
        if not callable(self.build):
            raise ConfigError(
                f"a recipe's build is a function of a config and a folder, not {self.build!r}"
            )
        if not isinstance(self.example_env, str):
            raise ConfigError(f"example_env is an environment's id, not {self.example_env!r}")
        if not isinstance(self.presets, Mapping) or not all(
            isinstance(name, str) and isinstance(values, Mapping)
            for name, values in self.presets.items()
        ):
            raise ConfigError(
                'presets maps names to settings, as in {"CartPole-v1": {"batch_size": 64}}'
            )
