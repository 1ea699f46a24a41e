"""Saves a run, and its policy, between iterations."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlweave.cluster.group import Group
from rlweave.framework import Context, Middleware, NonFiniteError, StateError, Task, middleware
from rlweave.framework.checkpoints import (
    RESCUED,
    checkpoint_path,
    iteration_of,
    list_checkpoints,
    list_parts,
    locked,
    part_path,
    policy_path,
)
from rlweave.framework.declare import walk
from rlweave.framework.files import require_savable, write_file
from rlweave.framework.given import Given
from rlweave.framework.options import Count, check
from rlweave.framework.schedules import Cadence, one_unit
from rlweave.framework.signals import stopping_on_signals
from rlweave.framework.state import Record
from rlweave.middleware.checkpoint_folder import claim, holds_run, require_free, require_seen
from rlweave.policies import PolicyWrapper
from rlweave.policies.core.loading import take_snapshot
from rlweave.policies.core.team import Team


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
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Middleware:
    """Save the whole run periodically (if a period is given) and at its end, and the best policy.

    While it is in a pipeline, SIGINT and SIGTERM finish the iteration and save before they act.

    The period is one of `env_steps`, `train_iters`, `episodes`, `iterations` and `seconds`.

    Args:
        when: Also save whenever this test holds, as in a stage that the period does not count.
        keep: How many full checkpoints to keep.
        snapshots: Also keep the policy of every checkpoint.
        policy: The policy to save apart; by default the one that is evaluated, or else trained.
        settings: Plain values that give the saved state its meaning, such as the environment's
            id. A resume with other values is refused by name.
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
    keep = check("keep", keep, Count)
    saver = _Saver(Path(folder), keep, snapshots, policy, _plain(settings or {}), overwrite)

    @middleware(
        reads=cadence.reads if cadence else (),
        uses={"checkpointer": saver, "checkpoint_cadence": cadence},
        during=saver.during,
        on_finish=lambda ctx: ctx.defer(saver.finish),
    )
    def checkpointer(ctx: Context) -> None:
        ctx.defer(saver.after_iteration)
        if (cadence and cadence.due(ctx)) or (when and when(ctx)):
            ctx.defer(saver.save)

    return checkpointer


class _Saver:
    def __init__(
        self,
        folder: Path,
        keep: int,
        snapshots: bool,
        policy: Any,
        settings: dict[str, Any],
        overwrite: bool,
    ) -> None:
        self._folder, self._keep, self._snapshots = folder, keep, snapshots
        self._policy, self._settings, self._overwrite = policy, settings, overwrite
        self._run_id = uuid.uuid4().hex
        self._saved_at: int | None = None  # the iteration of this run's last checkpoint
        self._is_current = False  # whether nothing has happened since
        self._best: Any = None  # the last iteration's `best_policy`
        self._to_beat: float | None = None  # a best.pt's score from after the last checkpoint
        self._is_resumed = self._is_checked = False
        self._signals: list[int] = []  # that wait for the iteration's end
        self._task: Task[Any] | None = None  # while it has updates that are not saved
        self._group: Group | None = None

    def join_learners(self, group: Group) -> None:
        self._group = group

    @contextmanager
    def during(self, ctx: Context) -> Iterator[None]:
        self._is_current, group = False, self._group
        with stopping_on_signals(ctx) if group and group.rank else self._holding(ctx):
            if group:
                ctx.defer(lambda task: self._follow(group))
            yield

    @contextmanager
    def _holding(self, ctx: Context) -> Iterator[None]:
        with locked(self._folder, "checkpoints"), stopping_on_signals(ctx) as self._signals:
            is_ours = holds_run(self._folder, self._run_id, self._saved_at)
            if not (is_ours or self._overwrite):
                require_free(self._folder, is_restart=self._is_resumed and self._saved_at is None)
            # Not at once: other middleware have yet to accept the folder.
            ctx.defer(lambda task: self._claim(clear=self._overwrite and not is_ours))
            try:
                yield
            except Exception as error:
                self._rescue(error)
                raise
            finally:
                self._task = None

    def _rescue(self, error: Exception) -> None:
        """The run's state is not whole now, but the policy's training need not be lost."""
        if self._task is None:
            return
        with suppress(Exception):  # the first error is the one to report
            if snapshot := self._snapshot(self._task):
                self._write_policy(self._task.ctx, snapshot, RESCUED)
                error.add_note(f"The policy is saved as {policy_path(self._folder, RESCUED)}")

    def _snapshot(self, task: Task[Any]) -> dict[str, Any] | None:
        candidates = main_policies(task) if self._policy is None else [self._policy]
        return next(filter(None, map(take_snapshot, candidates)), None)

    def _follow(self, group: Group) -> None:
        self._run_id = group.taken_from(0, "the run's folder", self._run_id)
        require_seen(self._folder, self._run_id)

    def _claim(self, clear: bool) -> None:
        score = claim(self._folder, self._run_id, self._saved_at, clear=clear)
        self._to_beat = self._to_beat if score is None else score
        self._overwrite = False

    def after_iteration(self, task: Task[Any]) -> None:
        self._task = task if getattr(task.ctx, "train_iter", 1) else None
        if not self._is_checked:
            self._is_checked = True
            _require_savable(task)
        self.save_best(task)

    def save_best(self, task: Task[Any]) -> None:
        self._is_current, self._best = False, getattr(task.ctx, "best_policy", None)
        if self._best is None:
            return
        if self._to_beat is None or task.ctx.best_eval_value >= self._to_beat:
            self._write_policy(task.ctx, self._best, "best")
            self._to_beat = None

    def finish(self, task: Task[Any]) -> None:
        # An evaluation that ran elsewhere may have been taken in after the last iteration.
        if getattr(task.ctx, "best_policy", None) is not self._best:
            self.save_best(task)
        self.save(task)

    def save(self, task: Task[Any]) -> None:
        ctx = task.ctx
        if self._is_current and self._saved_at == ctx.iteration:
            return
        if group := self._group:
            # The leader's file comes last, so a checkpoint that is listed has all its parts.
            if not group.is_leader:
                self._write_checkpoint(task, group.rank)
                self._is_current = True
            group.exchange("a checkpoint")
            if not group.is_leader:
                return
        if (snapshot := self._snapshot(task)) is not None:
            _require_finite(snapshot, ctx)
            if self._snapshots:
                self._write_policy(ctx, snapshot, f"iteration-{ctx.iteration:010}")
        # A latest.pt with no checkpoint beside it must mean that they were deleted.
        if is_first := not list_checkpoints(self._folder):
            self._write_checkpoint(task)
        if snapshot is not None:
            self._write_policy(ctx, snapshot, "latest")
        self._task = None
        if not is_first:
            self._write_checkpoint(task)
        self._is_current = True
        for old in list_checkpoints(self._folder)[: -self._keep]:
            old.unlink()
        oldest = iteration_of(list_checkpoints(self._folder)[0])
        for part in (part for part in list_parts(self._folder) if iteration_of(part) < oldest):
            part.unlink()

    def _write_checkpoint(self, task: Task[Any], rank: int = 0) -> None:
        before, self._saved_at = self._saved_at, task.ctx.iteration
        try:
            path = part_path(checkpoint_path(self._folder, task.ctx.iteration), rank)
            write_file(path, "checkpoint", task.state_dict(copy=False))
        except BaseException:
            self._saved_at = before
            raise

    def _write_policy(self, ctx: Any, snapshot: dict[str, Any], name: str) -> None:
        _require_finite(snapshot, ctx)
        names = ("iteration", "env_step", "train_iter", "eval_value")
        progress = {name: getattr(ctx, name, None) for name in names}
        progress["context"] = {name: getattr(ctx, name) for name in ctx.saved_with_policy}
        progress["has_stopped"] = ctx.is_stopping and not self._signals
        write_file(policy_path(self._folder, name), "policy", {**progress, **snapshot})

    def state_dict(self) -> dict[str, Any]:
        state = {"run_id": self._run_id, "saved_at": self._saved_at, "to_beat": self._to_beat}
        return state | {"settings": self._settings}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        changes = [
            f"{name} was {saved!r} and is now {self._settings[name]!r}"
            for name, saved in state["settings"].items()
            if self._settings.get(name, saved) != saved
        ]
        if changes:
            raise StateError(
                f"{'; '.join(changes)}. What the run has saved would mean something else, so put "
                "that back, or train a new run"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id, self._saved_at = state["run_id"], state["saved_at"]
        self._to_beat, self._is_resumed = state["to_beat"], True


def _require_savable(task: Task[Any]) -> None:
    """Now, and not at a first checkpoint that may be the run's end."""
    state = task.state_dict(copy=False)
    for name, value in state["context"].items():
        require_savable(value, f"ctx.{name}", exactly=value is getattr(task.ctx, name))
    for name, value in state["objects"].items():
        require_savable(value, name, exactly=isinstance(task.objects[name], Record))


def _plain(value: Any) -> Any:
    """As a file holds it, so that it equals itself when read back. An object is only its kind."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike | Given) or (type(value) is float and math.isnan(value)):
        return str(value)
    is_plain = value is None or type(value) in (bool, int, float, str)
    return value if is_plain else type(value).__name__


def _require_finite(snapshot: dict[str, Any], ctx: Context) -> None:
    for key, value in snapshot["weights"].items():
        if isinstance(value, torch.Tensor) and not value.isfinite().all():
            raise NonFiniteError(
                f"the policy's {key} is not finite after iteration {ctx.iteration}, so it is "
                "not saved; lower the learning rate, or clip gradients"
            )


def main_policies(task: Task[Any]) -> list[Any]:
    """The likeliest first: the one that is evaluated, a wrapper, a learner, and then any."""
    steps = list(walk(task.steps))
    acting = [step.uses["policy"] for step in steps if "policy" in step.uses]
    return [
        *(step.uses.get("policy") for step in steps if "eval_env" in step.uses),
        *(policy for policy in acting if isinstance(policy, PolicyWrapper | Team)),
        *(used for step in steps if "train_data" in step.reads for used in step.uses.values()
          if hasattr(used, "collect")),
        *acting,
        task.objects.get("learner"),
    ]  # fmt: skip
