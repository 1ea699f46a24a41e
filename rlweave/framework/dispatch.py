"""Runs a list of middleware, and then the second halves of its generators."""

from collections.abc import Callable, Generator, Iterable
from types import GeneratorType
from typing import Any, TypeAlias

from rlweave.framework.errors import WiringError

Middleware: TypeAlias = Callable[[Any], Any]


class Chain:
    """A callable list of middleware."""

    __slots__ = ("steps",)

    def __init__(self, steps: Iterable[Middleware]) -> None:
        self.steps = tuple(steps)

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
