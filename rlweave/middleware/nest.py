"""A task inside another one."""

from typing import Any

from rlweave.framework import ConfigError, Context, Middleware, Task, middleware
from rlweave.framework.declare import walk


def subtask(task: Task[Any], *, name: str = "subtask") -> Middleware:
    """Run one more iteration of `task`, on its own context, with its own counters.

    Its metrics go to this pipeline's logger, and its state into this pipeline's checkpoints.
    Each call is one `task.run`, so its start and finish hooks run each time, and `ctx.stop()`
    in it ends nothing here; end its phase with `until=lambda ctx: task.ctx.is_stopping`.

    Args:
        name: What its state is saved under.
    """
    if not isinstance(task, Task):
        raise ConfigError(f"subtask takes a Task, not a {type(task).__name__}")
    task.check()
    inside = ", ".join(step.name for step in walk(task.steps) if not step.children)

    @middleware(writes="metrics", uses={name: task}, detail=f"{type(task.ctx).__name__}: {inside}")
    def subtask(ctx: Context) -> None:
        own, task.ctx.metrics = task.ctx.metrics, ctx.metrics
        try:
            task.run(max_iterations=task.ctx.iteration + 1)
        finally:
            task.ctx.metrics = own

    return subtask
