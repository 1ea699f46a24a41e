"""A learner's copies in other processes, with which it shares each update."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.tree import first_leaf
from rlweave.policies.watch import untraced


class Peers:
    """Until `join` there are none, and nothing here costs anything.

    Attributes:
        share: This process's part of the rows of the current update, as a tensor.
        rows: Those of all the processes.
        is_idle: This process has run out of rows, and repeats a batch that counts for nothing.
    """

    share: Tensor
    rows: Tensor

    def __init__(self) -> None:
        self.is_alone, self.is_idle = True, False

    def join(self, add_up: Callable[[Tensor], None], device: torch.device) -> None:
        """`add_up` replaces a tensor by its sum over all the processes."""
        self.is_alone, self.add_up = False, add_up
        self.share, self.rows = torch.ones((), device=device), torch.ones((), device=device)

    def mean(self, value: Tensor) -> Tensor:
        """Given a mean over this process's rows, the mean over all: a statistic, not a loss."""
        if self.is_alone:
            return value
        self.add_up(total := value.detach() * self.share)
        return total

    @untraced
    def update(
        self, learner: Any, batch: dict[str, Any], scheduled: Mapping[str, float]
    ) -> dict[str, Tensor]:
        """Update the learner. The numbers that it returns are the same in every process."""
        if "weight" in batch and hasattr(learner.update, "ignores_padding"):
            self.share.copy_(batch["weight"].sum())
        else:
            self.share.fill_(len(first_leaf(batch.get("obs", batch))))
        if self.is_idle:
            self.share.zero_()
        self.add_up(self.rows.copy_(self.share))
        self.share.div_(self.rows.clamp(min=1e-30))
        learner._structure.refresh()
        for optimizer in learner._structure.optimizers:
            vars(optimizer)["peers"] = self  # a module's own setattr is slow
        output = learner._updater(batch, scheduled)
        names = [k for k, x in (output or {}).items() if isinstance(x, Tensor) and not x.ndim]
        if not names:
            return output
        means = self.mean(torch.stack([output[name].float() for name in names]))
        return {**output, **dict(zip(names, means.unbind(), strict=True))}

    def __getstate__(self) -> dict[str, Any]:
        return {"is_alone": True, "is_idle": False}  # a copy learns by itself
