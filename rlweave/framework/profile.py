"""Times each middleware of a pipeline."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from rlweave.framework.declare import Middleware, declaration_of, with_children
from rlweave.framework.describe import label
from rlweave.framework.dispatch import around_halves


@dataclass
class Timing:
    """A combinator's time includes its children. A generator's leaves out what runs at `yield`."""

    name: str
    depth: int
    calls: int = 0
    seconds: float = 0.0

    @contextmanager
    def half(self, is_second: bool) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds += perf_counter() - start


class Profile:
    """`timings` in pipeline order. Print it for a table."""

    def __init__(self) -> None:
        self.timings: list[Timing] = []
        self._learners: dict[int, Any] = {}

    def instrument(self, steps: Iterable[Middleware], depth: int = 0) -> list[Middleware]:
        timed = []
        for step in steps:
            declaration = declaration_of(step)
            timing = Timing(label(declaration), depth)
            self.timings.append(timing)
            self._learners |= {id(x): x for x in declaration.uses.values() if _has_paths(x)}
            # A user's wrapper carries its combinator's declaration, but cannot be rebuilt from it.
            if declaration.children and not hasattr(step, "__wrapped__"):
                step = with_children(step, self.instrument(declaration.children, depth + 1))
            timed.append(_timed(step, timing))
        return timed

    def __str__(self) -> str:
        total = sum(timing.seconds for timing in self.timings if timing.depth == 0) or 1.0
        names = ["  " * timing.depth + timing.name for timing in self.timings]
        width = max(map(len, ["middleware", *names]))
        rows = [f"{'middleware':{width}} {'calls':>10} {'seconds':>9} {'share':>6} {'µs/call':>11}"]
        for name, t in zip(names, self.timings, strict=True):
            rows.append(
                f"{name:{width}} {t.calls:10,} {t.seconds:9.2f} {t.seconds / total:6.1%} "
                f"{1e6 * t.seconds / max(t.calls, 1):11,.1f}"
            )
        for learner in self._learners.values():
            rows += [f"{type(learner).__name__}, {k}: {x}" for k, x in learner.paths().items()]
        return "\n".join(rows)


def _has_paths(used: Any) -> bool:
    return callable(getattr(type(used), "paths", None)) and hasattr(used, "learn")


def _timed(step: Middleware, timing: Timing) -> Middleware:
    def timed(ctx: Any) -> Any:
        timing.calls += 1
        start = perf_counter()
        result = step(ctx)
        timing.seconds += perf_counter() - start
        return around_halves(result, timing.half)

    timed.declaration = declaration_of(step)  # type: ignore[attr-defined]
    return timed
