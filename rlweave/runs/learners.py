"""`train` and `resume` under torchrun, where the first process keeps the run's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from rlweave.cluster.group import Group, learner_count
from rlweave.framework import ConfigError, Task
from rlweave.middleware.learners.task import SharedTask
from rlweave.recipes import RecipeConfig

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class Learners:
    """With one process, this changes nothing."""

    def __init__(self, config: RecipeConfig, timeout: float) -> None:
        self.count = learner_count()
        if self.count > 1 and config.device.startswith("cuda"):
            _choose_gpu(config.device)
        self._group = Group(timeout) if self.count > 1 else None
        self.is_leader = self._group is None or self._group.is_leader

    def is_restart(self) -> bool:
        """Whether torchrun or Slurm has started this command again, on any of the machines."""
        own = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
        return any(self._group.gather("the start", own)) if self._group else own

    def leaders(self, folder: Path | None) -> Any:
        if self._group is None:
            return folder
        absolute = self._group.taken_from(0, "the choice of a folder", folder and folder.absolute())
        return folder if self.is_leader else absolute

    def joined(self, task: Task[Any]) -> Task[Any]:
        is_done = self._group is None or isinstance(task, SharedTask)
        return task if is_done else SharedTask(task, self._group)  # type: ignore[arg-type]

    @contextmanager
    def one_voice(self) -> Iterator[None]:
        """Only the leader prints. Errors and warnings come from any of them."""
        if self.is_leader:
            yield
            return
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            yield


def _choose_gpu(device: str) -> None:
    """So that plain "cuda" means another one in each process of a machine."""
    if device != "cuda":
        raise ConfigError(
            f"each learner takes a GPU of its own; give --device cuda, not {device}, and choose "
            "the GPUs with CUDA_VISIBLE_DEVICES"
        )
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise ConfigError(
            f"this machine has {count} GPUs, and each learner takes one; lower --nproc-per-node, "
            "or give --device cpu"
        )
    torch.cuda.set_device(index)
