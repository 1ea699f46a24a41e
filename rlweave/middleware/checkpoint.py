"""Saves a run, and its policy, between iterations."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from rlweave.framework import Context, Middleware, NonFiniteError, Task, middleware
from rlweave.framework.checkpoints import (
    checkpoint_path,
    folder_taken,
    list_checkpoints,
    locked,
    policy_path,
)
from rlweave.framework.declare import walk
from rlweave.framework.files import replacing, write_file
from rlweave.framework.options import Count, check
from rlweave.framework.schedules import Cadence, one_unit
from rlweave.framework.signals import stopping_on_signals
from rlweave.policies import PolicyWrapper
from rlweave.policies.core.loading import take_snapshot


def checkpointer(
    folder: str | os.PathLike[str],
    *,
    env_steps: int | None = None,
    train_iters: int | None = None,
    episodes: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    when: Callable[[Any], bool] | None = None,
    keep: int = 2,
    snapshots: bool = False,
    policy: Any = None,
    overwrite: bool = False,
) -> Middleware:
    """Save the whole run periodically (if a period is given) and at its end, and the best policy.

    While it is in a pipeline, SIGINT and SIGTERM finish the iteration and save before they act.

    Args:
        when: Also save whenever this test holds, as in a stage that the period does not count.
        keep: How many full checkpoints to keep.
        snapshots: Also keep the policy of every checkpoint.
        policy: The policy to save apart; by default the one that is evaluated, or else trained.
        overwrite: Delete another run's checkpoints and policies from the folder.
    """
    periods: dict[str, Any] = {
        "env_steps": env_steps,
        "train_iters": train_iters,
        "episodes": episodes,
        "iterations": iterations,
        "seconds": seconds,
    }
    is_periodic = any(period is not None for period in periods.values())
    cadence = Cadence(*one_unit("checkpointer", **periods)) if is_periodic else None
    saver = _Saver(Path(folder), check("keep", keep, Count), snapshots, policy, overwrite)

    @middleware(
        reads=cadence.reads if cadence else (),
        uses={"checkpointer": saver, "checkpoint_cadence": cadence},
        during=saver.during,
        on_finish=lambda ctx: ctx.defer(saver.finish),
    )
    def checkpointer(ctx: Context) -> None:
        ctx.defer(saver.save_best)
        if (cadence and cadence.due(ctx)) or (when and when(ctx)):
            ctx.defer(saver.save)

    return checkpointer


class _Saver:
    def __init__(
        self, folder: Path, keep: int, snapshots: bool, policy: Any, overwrite: bool
    ) -> None:
        self._folder, self._keep, self._snapshots = folder, keep, snapshots
        self._policy, self._overwrite = policy, overwrite
        self._run_id = uuid.uuid4().hex
        self._saved_at: int | None = None  # the iteration of this run's last checkpoint
        self._is_current = False  # whether nothing has happened since
        self._best: Any = None  # the last iteration's `best_policy`

    @contextmanager
    def during(self, ctx: Context) -> Iterator[None]:
        with locked(self._folder, "checkpoints"), stopping_on_signals(ctx):
            self._claim()
            self._is_current = False
            yield

    def _claim(self) -> None:
        found = list_checkpoints(self._folder)
        ours = None if self._saved_at is None else checkpoint_path(self._folder, self._saved_at)
        marker = self._folder / "run-id.txt"
        is_marked = marker.exists() and marker.read_bytes().strip() == self._run_id.encode()
        if is_marked and ours in found:
            # Later ones are damaged, or were passed over on purpose. They must not count as the
            # newest, but they are not ours to delete.
            for path in found[found.index(ours) + 1 :]:
                path.replace(path.with_suffix(".superseded"))
        elif self._overwrite:
            for path in (*found, *policy_path(self._folder, "*").parent.glob("*.pt")):
                path.unlink()
        elif found:
            raise folder_taken(self._folder)
        for path in self._folder.glob("*/.*.pt.partial"):  # left by a kill during a save
            path.unlink()
        if not is_marked:
            with replacing(marker) as file:
                file.write(self._run_id.encode())
        self._overwrite = False

    def save_best(self, task: Task[Any]) -> None:
        self._is_current, self._best = False, getattr(task.ctx, "best_policy", None)
        if self._best is not None:
            self._write_policy(task.ctx, self._best, "best")

    def finish(self, task: Task[Any]) -> None:
        # An evaluation that ran elsewhere may have been taken in after the last iteration.
        if getattr(task.ctx, "best_policy", None) is not self._best:
            self.save_best(task)
        self.save(task)

    def save(self, task: Task[Any]) -> None:
        ctx = task.ctx
        if self._is_current and self._saved_at == ctx.iteration:
            return
        candidates = _main_policies(task) if self._policy is None else [self._policy]
        snapshot = next(filter(None, map(take_snapshot, candidates)), None)
        if snapshot is not None:
            self._write_policy(ctx, snapshot, "latest")
            if self._snapshots:
                self._write_policy(ctx, snapshot, f"iteration-{ctx.iteration:010}")
        before, self._saved_at = self._saved_at, ctx.iteration
        try:
            path = checkpoint_path(self._folder, ctx.iteration)
            write_file(path, "checkpoint", task.state_dict(copy=False))
        except BaseException:
            self._saved_at = before
            raise
        self._is_current = True
        for old in list_checkpoints(self._folder)[: -self._keep]:
            old.unlink()

    def _write_policy(self, ctx: Any, snapshot: dict[str, Any], name: str) -> None:
        for key, value in snapshot["weights"].items():
            if isinstance(value, torch.Tensor) and not value.isfinite().all():
                raise NonFiniteError(
                    f"the policy's {key} is not finite after iteration {ctx.iteration}, so it is "
                    "not saved; lower the learning rate, or clip gradients"
                )
        names = ("iteration", "env_step", "train_iter", "eval_value")
        progress = {name: getattr(ctx, name, None) for name in names}
        progress["context"] = {name: getattr(ctx, name) for name in ctx.saved_with_policy}
        write_file(policy_path(self._folder, name), "policy", {**progress, **snapshot})

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id, "saved_at": self._saved_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id, self._saved_at = state["run_id"], state["saved_at"]


def _main_policies(task: Task[Any]) -> list[Any]:
    """The likeliest first: the one that is evaluated, a wrapper, a learner, and then any."""
    steps = list(walk(task.steps))
    acting = [step.uses["policy"] for step in steps if "policy" in step.uses]
    return [
        *(step.uses.get("policy") for step in steps if "eval_env" in step.uses),
        *(policy for policy in acting if isinstance(policy, PolicyWrapper)),
        *(used for step in steps if "train_data" in step.reads for used in step.uses.values()
          if hasattr(used, "collect")),
        *acting,
        task.objects.get("learner"),
    ]  # fmt: skip
