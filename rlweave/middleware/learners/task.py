"""`several_learners`: a Task whose iterations, stops and resumes are those of all processes."""

import os
import time
import warnings
from pathlib import Path
from typing import Any, Self

from rlweave.cluster.group import USUAL_TIMEOUT, Group, learner_count
from rlweave.framework import CheckpointError, Middleware, RlweaveWarning, Task, WiringError
from rlweave.framework.checkpoints import list_checkpoints, part_path
from rlweave.framework.files import read_file
from rlweave.framework.schedules import Cadence
from rlweave.framework.task import C
from rlweave.middleware.learners.parts import learners_of, require_shareable
from rlweave.middleware.learners.shared import Counters, Weights
from rlweave.middleware.learners.steps import in_step
from rlweave.middleware.learners.streams import part_streams


def several_learners(task: Task[C], *, timeout: float = USUAL_TIMEOUT) -> Task[C]:
    """Under torchrun, the task as one of several that train together. Otherwise, the task itself.

    Call it on the finished pipeline, before `resume` and `run`. Each process gets the first one's
    weights, and episodes and random numbers of its own. Only the first evaluates and logs.

    Args:
        timeout: Seconds to wait for another process that is alive, as during an evaluation.
    """
    if learner_count() == 1 or isinstance(task, SharedTask):
        return task
    return SharedTask(task, Group(timeout))


class SharedTask(Task[C]):
    def __init__(self, task: Task[C], group: Group) -> None:
        super().__init__(task.ctx, profile=task.profile is not None)
        require_shareable(task)
        self.steps, self.learners, self._group = task.steps, group.size, group
        objects, learners = list(self.objects.values()), learners_of(task)
        for learner in learners:
            group.open(learner.device)
            learner.peers.join(group.add_up, learner.device)
            _stop_compiling(learner, warns=group.is_leader)
        self._counters, self._weights = Counters(group), Weights(group, learners, objects)
        self._now = 0.0  # by the leader's clock, when the iteration began
        for used in objects:
            if isinstance(used, Cadence):
                used.clock = lambda: self._now
            if hasattr(type(used), "join_learners"):
                used.join_learners(group)
        self._weights.take_leaders()
        part_streams([*objects, *learners], group.rank)

        def sharer(ctx: Any) -> None:
            self._counters.share(ctx)
            self._weights.share_statistics()

        steps = [*in_step(task.steps, group, self._counters, learners), sharer]
        self._runnable = self.profile.instrument(steps) if self.profile else steps

    def use(self, *steps: Middleware) -> Self:
        raise WiringError("add all the middleware before the call of several_learners")

    def _iterate(self) -> None:
        self._counters.begin(self.ctx)
        self._weights.begin()
        super()._iterate()
        self._weights.require_alike(self.ctx.iteration)

    def _is_over(self) -> bool:
        """Asked of all, as a signal may reach any one of them at any moment."""
        ctx = self.ctx
        own = super()._is_over(), ctx.is_stopping, time.monotonic()
        table = self._group.exchange("the end of an iteration", *own)
        self._now = table[0, 2]
        if table[:, 1].any():
            ctx.stop()
        if ctx.iteration in (1, 10) or ctx.iteration % 100 == 99:
            self._weights.require_alike(ctx.iteration)
        return bool(table[:, 0].any())

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        return super().state_dict(copy=copy) | {"learners": self.learners}

    def resume(self, path: str | os.PathLike[str], *, missing_ok: bool = False) -> Self:
        """Each process loads its part of the last checkpoint that is whole for all of them."""
        path, group = Path(path), self._group
        files = group.taken_from(0, "resume", [path] if path.is_file() else list_checkpoints(path))
        if not files:
            return super().resume(path, missing_ok=missing_ok)
        while True:
            try:
                saved = read_file(part_path(files.pop(), group.rank), "checkpoint")
                answer = saved.get("learners", 1), ""
            except CheckpointError as error:
                answer = self.learners, str(error)
            counts, faults = zip(*group.gather("resume", answer), strict=True)
            self._require_learners(counts[0])
            if not (fault := next(filter(None, faults), None)):
                self.load_state_dict(saved)
                return self
            if not files:
                raise CheckpointError(fault)
            if group.is_leader:
                message = f"{fault}; using the checkpoint before it"
                warnings.warn(message, RlweaveWarning, stacklevel=2)


def _stop_compiling(learner: Any, *, warns: bool) -> None:
    """A compiler may reorder the sums, and a process with a short batch would not follow."""
    if learner._updater.compiled is not None and warns:
        message = "the update runs eagerly, not compiled: several learners share it"
        warnings.warn(message, RlweaveWarning, stacklevel=2)
    learner._updater.compiled = None
