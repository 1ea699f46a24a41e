"""The Task: runs a chain of middleware over a context, one iteration at a time."""

import os
from contextlib import ExitStack
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, Generic, Self, TypeVar

from rlweave.framework import state
from rlweave.framework.context import Context, transient_fields
from rlweave.framework.declare import Middleware, require_callables, walk
from rlweave.framework.describe import describe
from rlweave.framework.dispatch import Chain
from rlweave.framework.editing import Change, edited
from rlweave.framework.errors import ConfigError, StateError, WiringError
from rlweave.framework.options import Natural, check
from rlweave.framework.profile import Profile
from rlweave.framework.wiring import check_wiring

C = TypeVar("C", bound=Context)

# True inside any task's middleware. It is how a nested task knows that it only borrows.
_INSIDE_A_RUN = ContextVar("inside_a_run", default=False)


class Task(Generic[C]):
    """A pipeline of middleware, with its context.

    With `profile=True` each middleware is timed; print `task.profile` after a run.
    """

    learners = 1  # the processes that run it together

    def __init__(self, ctx: C, *, profile: bool = False) -> None:
        if not isinstance(ctx, Context):
            raise ConfigError(f"Task takes a context, such as OnlineRLContext(), not {ctx!r}")
        self.ctx = ctx
        self.profile = Profile() if profile else None
        self.steps: tuple[Middleware, ...] = ()
        self.limits: dict[str, int] = {}  # of the current run, by context field
        self._runnable: list[Middleware] = []
        self._dropped: list[Middleware] = []  # what they use is still to be closed
        self._has_run = self._is_iterating = self._is_running = False
        self._checked: tuple[Middleware, ...] | None = None

    def use(self, *steps: Middleware) -> Self:
        """Add middleware to the end of the chain."""
        require_callables(steps)
        self.steps += steps
        self._runnable += self.profile.instrument(steps) if self.profile else steps
        return self

    def insert(
        self, *steps: Middleware, before: str | None = None, after: str | None = None
    ) -> Self:
        """Add middleware beside another, which may be inside a combinator.

        A middleware is named as `describe()` prints it, such as "trainer" or "repeat(times=8)".
        Of several with one name, "trainer#2" is the second. The next run checks the wiring again.

        Args:
            steps: The new middleware.
            before: The name of the one that they come before.
            after: Or the name of the one that they follow.
        """
        require_callables(steps)
        if (before is None) == (after is None):
            raise ConfigError("insert takes exactly one of before=, after=")
        if before is not None:
            return self._edit(before, lambda old: (*steps, old))
        return self._edit(after, lambda old: (old, *steps))

    def replace(self, name: str, *steps: Middleware) -> Self:
        """Put these `steps` in the place of the middleware with this `name`, as in `insert`."""
        require_callables(steps)

        def change(old: Middleware) -> tuple[Middleware, ...]:
            self._dropped.append(old)
            return steps

        return self._edit(name, change)

    def remove(self, name: str) -> Self:
        """Take out the middleware with this `name`, as in `insert`."""
        return self.replace(name)

    def _edit(self, name: Any, change: Change) -> Self:
        if self._is_running:
            raise WiringError("a pipeline cannot change while it runs; edit it between two runs")
        steps = edited(self.steps, name, change)
        self.steps, self._runnable, self.profile = (), [], self.profile and Profile()
        return self.use(*steps)

    def check(self) -> None:
        """Raise a `WiringError` if the pipeline reads a field that nothing has written."""
        fields = () if self._has_run else transient_fields(type(self.ctx))
        given = [name for name in fields if getattr(self.ctx, name) is not None]
        check_wiring(self.steps, self.ctx, given)

    def run(
        self,
        *,
        max_env_steps: int | None = None,
        max_train_iters: int | None = None,
        max_iterations: int | None = None,
    ) -> C:
        """Iterate until a total is reached or `ctx.stop()` is called. Call it again to go on."""
        # A subtask runs once an iteration. After a first run only new middleware can fail it.
        if self._checked is not self.steps:
            self.check()
            self._checked = self.steps if self._has_run else None
        self.limits = self._limits(
            max_env_steps=("env_step", max_env_steps),
            max_train_iters=("train_iter", max_train_iters),
            max_iterations=("iteration", max_iterations),
        )
        ctx, declarations = self.ctx, list(walk(self.steps))
        ctx._stopping, ctx._limits = False, self.limits
        ctx._deferred.clear()
        with ExitStack() as stack:
            stack.callback(_INSIDE_A_RUN.reset, _INSIDE_A_RUN.set(True))
            stack.callback(setattr, self, "_is_running", False)
            self._is_running = True
            # A middleware that stands in two places starts and finishes once.
            for during in dict.fromkeys(d.during for d in declarations if d.during):
                stack.enter_context(during(ctx))
            self._settle()
            self._iterate()
            for on_finish in dict.fromkeys(d.on_finish for d in declarations if d.on_finish):
                on_finish(ctx)
            self._settle()
        return ctx

    def _iterate(self) -> None:
        ctx, chain = self.ctx, Chain(self._runnable)
        while not self._is_over():
            if self._has_run:
                ctx.reset()
            self._has_run = self._is_iterating = True
            try:
                chain(ctx)
                ctx.metrics.settle()
            except AttributeError as error:
                from rlweave.framework.batch import missing_field  # loads torch

                if message := missing_field(error):
                    raise WiringError(message) from error
                raise
            finally:
                self._is_iterating = False
            ctx.iteration += 1
            self._settle()

    def _is_over(self) -> bool:
        for counter, limit in self.limits.items():
            if getattr(self.ctx, counter) >= limit:
                return True
        return self.ctx._stopping

    def _settle(self) -> None:
        deferred = self.ctx._deferred
        while deferred:
            deferred.pop(0)(self)

    def _limits(self, **asked: tuple[str, int | None]) -> dict[str, int]:
        limits = {}
        for argument, (counter, limit) in asked.items():
            if limit is not None:
                if not hasattr(self.ctx, counter):
                    raise ConfigError(f"{argument} needs a context with {counter}")
                limits[counter] = check(argument, limit, Natural)
        if not self.steps and "iteration" not in limits:
            raise WiringError("the task has no middleware and would never end; call task.use(…)")
        return limits

    def describe(self) -> str:
        """The pipeline as a tree, with what each middleware reads, writes and uses."""
        return describe(f"Task({type(self.ctx).__name__})", self.steps)

    @property
    def objects(self) -> dict[str, Any]:
        """The objects that the middleware name in `uses`."""
        return state.used_objects(self.steps)

    def state_dict(self, *, copy: bool = True) -> dict[str, Any]:
        """The whole run's state. With `copy=False` it is good only until the run goes on."""
        self._require_between_iterations()
        gathered = state.gather(self.ctx, self.objects)
        return deepcopy(gathered) if copy else gathered

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Load, in place, the state of a pipeline that was built the same way."""
        self._require_between_iterations()
        self._require_learners(saved.get("learners", 1) if isinstance(saved, dict) else 1)
        state.restore(self.ctx, self.objects, saved)

    def _require_learners(self, saved: int) -> None:
        if saved != self.learners:
            how = f"under torchrun, with {saved} processes" if saved > 1 else "without torchrun"
            raise StateError(
                f"the run had {saved} learner{'s' * (saved > 1)} and now has {self.learners}; "
                f"resume it {how}, or start a new run from its policy with --init-from"
            )

    def _require_between_iterations(self) -> None:
        if self._is_iterating:
            raise StateError(
                "a run's state is whole only between iterations; in a middleware, call "
                "ctx.defer(lambda task: …)"
            )

    def resume(self, path: str | os.PathLike[str], *, missing_ok: bool = False) -> Self:
        """Load the last whole checkpoint of a run folder, or one checkpoint file.

        With `missing_ok`, a folder with no checkpoint yet is taken over from the beginning, so
        the same script can start a cluster job and restart it. A folder whose checkpoints were
        deleted is refused.
        """
        from rlweave.framework.checkpoints import read_last_checkpoint  # loads torch

        saved = read_last_checkpoint(path, missing_ok=missing_ok)
        self.load_state_dict(self.state_dict() if saved is None else saved)
        return self

    def close(self) -> None:
        """Close every used object that can be closed, even if one of them raises."""
        with ExitStack() as stack:
            for used in state.used_objects((*self.steps, *self._dropped)).values():
                if hasattr(type(used), "close"):
                    stack.callback(used.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # A task inside a middleware cannot tell what it borrowed from what it made.
        if not _INSIDE_A_RUN.get():
            self.close()
