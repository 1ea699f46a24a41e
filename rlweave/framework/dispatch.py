"""Runs a list of middleware, and then the second halves of its generators."""

import itertools
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any, TypeAlias

from rlweave.framework.errors import WiringError

Middleware: TypeAlias = Callable[[Any], Any]


class Chain:
    """A callable list of middleware. `unedited` has the learners they use, if none makes edits."""

    __slots__ = ("steps", "unedited")

    def __init__(self, steps: Iterable[Middleware], unedited: Iterable[Any] = ()) -> None:
        self.steps, self.unedited = tuple(steps), tuple(unedited)

    def __call__(self, ctx: Any) -> None:
        waiting: list[Generator[Any, None, Any]] = []
        try:
            for step in self.steps:
                result = step(ctx)
                # A generator that returns before its yield has no second half.
                if type(result) is GeneratorType and next(result, waiting) is not waiting:
                    waiting.append(result)
        except BaseException as error:
            _finish(waiting, error)
        else:
            if waiting:
                _finish(waiting, None)


def _finish(waiting: list[Generator[Any, None, Any]], error: BaseException | None) -> None:
    """Run second halves in reverse. Each sees, and may handle, an error from further down."""
    for generator in reversed(waiting):
        try:
            next(generator) if error is None else generator.throw(error)
            generator.close()
            name = getattr(generator, "__name__", "a middleware")
            raise WiringError(f"{name} yielded twice; a middleware may yield only once") from error
        except StopIteration:
            error = None
        except BaseException as raised:
            error = raised
    if error is not None:
        raise error


def around_halves(inner: Any, around: Callable[[bool], AbstractContextManager[Any]]) -> Any:
    """A middleware's result, such that a generator runs each half inside `around(is_second)`."""
    if type(inner) is not GeneratorType:
        return None

    def halves() -> Generator[None, None, None]:
        error: BaseException | None = None
        for is_second in itertools.chain([False], itertools.repeat(True)):
            with around(is_second):
                try:
                    next(inner) if error is None else inner.throw(error)
                except StopIteration:
                    return
            try:
                error = yield
            except GeneratorExit:
                return
            except BaseException as raised:
                error = raised

    outer: Any = halves()
    outer.__name__ = inner.__name__
    return outer
