"""Settings for the recipes that learn from a dataset."""

import hashlib
from dataclasses import dataclass
from typing import Any, ClassVar

from rlweave.data import Demonstrations, load_demonstrations
from rlweave.data.datasets import find_dataset
from rlweave.envs import EnvManager
from rlweave.framework import ConfigError
from rlweave.framework.given import given_value, is_only_a_name
from rlweave.framework.options import Count, Natural, Options
from rlweave.recipes.config.run import RecipeConfig


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    dataset: str | None = None
    """A Minari dataset's folder or id, such as `rlweave demos` writes, or an .npz or HDF5 file."""

    def demonstrations(self, env: Any = None) -> Demonstrations:
        """The dataset's episodes. Arrays that state no spaces get those of `env`."""
        spaces = env and (env.observation_space, env.action_space)
        return load_demonstrations(self._given_dataset(), spaces=spaces)

    def _given_dataset(self) -> Any:
        if self.dataset is None:
            raise ConfigError(
                "no dataset is given; record one with `rlweave demos DIR`, and add --dataset "
                "DIR/demos"
            )
        return given_value("dataset", self.dataset)

    def _dataset_digest(self) -> str | None:
        """Of its episodes, so that a dataset may be moved but not exchanged."""
        if self.dataset is None or is_only_a_name(self.dataset):  # which has a checksum in it
            return self.dataset
        found, digest = find_dataset(self.dataset), hashlib.sha256()
        for path in [found] if found.is_file() else sorted((found / "data").rglob("[!.]*")):
            if path == found or path.suffix in (".hdf5", ".arrow", ".parquet"):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"episodes with the checksum {digest.hexdigest()[:16]}"


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(DatasetOptions, RecipeConfig):
    """A run that counts updates. It uses its environment only for evaluation."""

    unit: ClassVar[str] = "train_iters"
    max_env_steps: ClassVar[None] = None  # so that any config can give `Task.run` both limits
    env: str = ""
    """A Gymnasium id to evaluate in. By default the dataset's; with '', there is no evaluation."""
    max_train_iters: Natural | None = 20_000
    """Stop at this total of updates."""
    decay_train_iters: Count | None = None
    """Updates over which the learning rate falls; by default the whole run."""
    eval_train_iters: Count | None = 2_000
    """Updates between evaluations; None turns them off."""
    log_train_iters: Count = 200
    """Updates between rows of the log."""
    checkpoint_train_iters: Count = 10_000
    """Updates between checkpoints."""

    def make_env(self, num_envs: int | None = None, *, seed: int | None = None) -> EnvManager:
        if not self.env:
            raise ConfigError("this run has a dataset and no environment; add --env ID")
        return super().make_env(num_envs, seed=seed)

    def period(self, part: str) -> dict[str, Any]:
        return super().period(part) if self.env or part != "eval" else {}

    def fixed_settings(self) -> dict[str, Any]:
        return super().fixed_settings() | {"dataset": self._dataset_digest()}
