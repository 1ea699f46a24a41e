"""Runs one middleware on a bare context."""

from typing import Any

from rlweave.framework import Context, Middleware, OnlineRLContext, Task


def run_middleware(
    step: Middleware,
    /,
    ctx: Context | None = None,
    *,
    then: Middleware | None = None,
    **fields: Any,
) -> Any:
    """Set `fields` on `ctx` (a new `OnlineRLContext` by default), run one iteration, return it.

    Nothing is checked or closed. Both halves of a generator run, with `then` between them, and
    so do the middleware's start and finish hooks.
    """
    ctx = OnlineRLContext() if ctx is None else ctx
    for name, value in fields.items():
        setattr(ctx, name, value)
    # An undeclared first step may have written anything, so no read is refused.
    task = Task(ctx).use(lambda ctx: None, step, *([then] if then else []))
    return task.run(max_iterations=ctx.iteration + 1)
