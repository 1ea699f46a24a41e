"""`check_middleware`: compares what a middleware does to the context with what it declares."""

from collections.abc import Iterable
from typing import Any

from rlweave.framework import Context, Middleware, OnlineRLContext, Task
from rlweave.framework.context import transient_fields
from rlweave.framework.declare import Declaration, require_callables
from rlweave.testing.recording import Access, Recorder
from rlweave.testing.reports import CheckError


def check_middleware(
    step: Middleware,
    /,
    ctx: Context | None = None,
    *,
    then: Middleware | None = None,
    **fields: Any,
) -> Any:
    """Like `run_middleware`, but raise a `CheckError` that lists each undeclared access.

    A middleware must declare each read of a field that resets to `None`, and each assignment or
    change in place of any field but `metrics`. A combinator's children answer for themselves.
    `then`, the hooks and deferred actions run unchecked.

    The `fields` are set on the context first.
    """
    require_callables([step])
    ctx = OnlineRLContext() if ctx is None else ctx
    recorder = Recorder(ctx)
    with recorder.listening():
        run_middleware(recorder.watched(step), ctx, then=then, **fields)
    may_be_missing = {name for name, new in transient_fields(type(ctx)).items() if new is None}
    faults = dict.fromkeys(
        f"{' > '.join(d.name for d in access.path)} {fault}"
        for access in recorder.accesses
        if (fault := _fault(access, may_be_missing))
    )
    if faults:
        raise CheckError("\n  ".join(["these accesses are not declared:", *faults]))
    return ctx


def _fault(access: Access, may_be_missing: set[str]) -> str | None:
    declarations, verb, name = _answerable(access.path), access.verb, access.name
    field = name.partition(".")[0]
    if verb in ("reads", "reads after"):
        is_late = verb == "reads after"
        reads = [read for d in declarations for read in (*d.reads, *d.reads_after * is_late)]
        if field not in may_be_missing or field in _fields(reads):
            return None
        if is_late:
            return f"reads {name} after its yield; add {name!r} to reads_after"
        return f"reads {name}; add {name!r} to reads"
    writes = [write for d in declarations for write in (*d.writes, *d.gives)]
    if field not in _fields(writes):
        if verb == "replaces":  # the assignment has been reported
            return None
    elif verb == "assigns":
        return None
    elif verb == "adds" and field in may_be_missing and name != field:
        # The wiring check knows a new leaf only by its name, or by a star.
        writes = [write for write in writes if write != field]
    if any(f"{name}.".startswith(f"{write.removesuffix('.*')}.") for write in writes):
        return None
    # The keys of a dictionary need no names of their own.
    fix = ".".join(name.split(".")[:2]) if field in may_be_missing else field
    return f"{verb} {name}{' in place' * (verb == 'changes')}; add {fix!r} to writes"


def _answerable(path: tuple[Declaration, ...]) -> list[Declaration]:
    """A middleware's declaration, and any that `middleware(…)` has since put around it."""
    found = [path[-1]]
    for parent in reversed(path[:-1]):
        if not parent.wraps:
            break
        found.append(parent)
    return found


def _fields(names: Iterable[str]) -> set[str]:
    return {choice.partition(".")[0] for name in names for choice in name.split("|")}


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
