"""Middleware that decide when, and how often, other middleware run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlweave.framework.declare import Middleware, Passes, combinator, declaration_of, run_children
from rlweave.framework.dispatch import Chain
from rlweave.framework.edits import Stretch
from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Updates, check, check_flag
from rlweave.framework.schedules import COUNTERS, Cadence, one_unit
from rlweave.framework.state import Record


def _require_test(name: str, test: Any) -> None:
    if not callable(test) or declaration_of(test).declared:
        raise ConfigError(f"{name} must be a test of the context, such as lambda ctx: …")


def chain(*steps: Middleware) -> Middleware:
    """Run `steps` in order, then their second halves."""
    return combinator(*steps, name="chain", passes="one", may_edit=False)(run_children)


def repeat(
    *steps: Middleware,
    times: int | Callable[[Any], int] | None = None,
    until: Callable[[Any], bool] | None = None,
) -> Middleware:
    """Run `steps` a number of `times`, or `until` a test holds, which is tried after each pass."""
    if (times is None) == (until is None):
        raise ConfigError("repeat takes exactly one of times=, until=")
    if until is not None:
        _require_test("until", until)
    fixed = None if until or callable(times) else check("times", times, Updates)
    passes: Passes = "until" if fixed is None else "many"
    if fixed in (0, 1):
        passes = "one" if fixed else "chosen"

    detail = "" if fixed is None else f"times={fixed}"

    @combinator(*steps, passes=passes, detail=detail, may_edit=fixed is None)
    def repeat(ctx: Any, run: Chain) -> None:
        if until is None:
            count: Any = check("times(ctx)", times(ctx), Updates) if callable(times) else fixed
            with Stretch(run.unedited if count > 1 else ()):
                for _ in range(count):
                    run(ctx)
            return
        while True:
            run(ctx)
            ctx.metrics.settle()  # the test may ask for a simulator's episodes
            if until(ctx):
                return

    return repeat


def every(
    *steps: Middleware,
    env_steps: int | None = None,
    train_iters: int | None = None,
    episodes: int | None = None,
    iterations: int | None = None,
    seconds: float | None = None,
    at_start: bool = False,
) -> Middleware:
    """Run `steps` once whenever the counter has crossed another multiple of the period.

    The period is one of `env_steps`, `train_iters`, `episodes`, `iterations` and `seconds`. With
    `at_start`, they also run on the first call.
    """
    unit, period = one_unit(
        "every",
        env_steps=env_steps,
        train_iters=train_iters,
        episodes=episodes,
        iterations=iterations,
        seconds=seconds,
    )
    cadence = Cadence(unit, period, at_start=check_flag("at_start", at_start))

    @combinator(
        *steps,
        passes="chosen" if (unit, period) == ("iterations", 1) else "some",
        reads=cadence.reads,
        uses={"cadence": cadence},
        detail=f"{unit}={period}",
        may_edit=False,
    )
    def every(ctx: Any, run: Chain) -> None:
        if cadence.due(ctx):
            run(ctx)

    return every


def when(predicate: Callable[[Any], bool], *steps: Middleware) -> Middleware:
    """Run `steps` if `predicate(ctx)` holds."""
    _require_test("the first argument of when", predicate)

    @combinator(*steps)
    def when(ctx: Any, run: Chain) -> None:
        if predicate(ctx):
            run(ctx)

    return when


def once(*steps: Middleware) -> Middleware:
    """Run `steps` on the first call only. A resumed run does not repeat them."""
    state = Record(done=False)

    @combinator(*steps, passes="some", uses={"once": state})
    def once(ctx: Any, run: Chain) -> None:
        if not state.done:
            run(ctx)
            state.done = True

    return once


@dataclass(frozen=True)
class Phase:
    steps: Middleware
    unit: str
    length: float
    until: Callable[[Any], bool] | None = None


def phase(
    *steps: Middleware,
    iterations: int | None = None,
    env_steps: int | None = None,
    episodes: int | None = None,
    train_iters: int | None = None,
    until: Callable[[Any], bool] | None = None,
) -> Phase:
    """One stage of `phases`: for a length, `until` a test holds after a pass, or for good.

    The length is one of `iterations`, `env_steps`, `episodes` and `train_iters`.
    """
    lengths = {
        "iterations": iterations,
        "env_steps": env_steps,
        "episodes": episodes,
        "train_iters": train_iters,
    }
    if all(length is None for length in lengths.values()):
        if until is not None:
            _require_test("until", until)
        declare = combinator(*steps, name="phase", passes="one", detail="until=…" if until else "")
        return Phase(declare(run_children), "iterations", float("inf"), until)
    if until is not None:
        raise ConfigError("phase takes a length or until=, not both")
    unit, length = one_unit("phase", **lengths)
    declare = combinator(
        *steps, name="phase", passes="one", reads=COUNTERS[unit], detail=f"{unit}={length}"
    )
    return Phase(declare(run_children), unit, length)


class _Place(Record):
    """The current phase's `index`, all `passes` so far, and the count at which it `began`."""

    __slots__ = ("_stages",)

    def __init__(self, stages: int) -> None:
        super().__init__(index=0, passes=0, began=None)
        self._stages = stages

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # After the last phase, nothing has begun.
        if (reached := state["index"] + (state["began"] is not None)) > self._stages:
            raise ValueError(f"it had reached phase {reached}, and this one has {self._stages}")
        super().load_state_dict(state)


def phases(*stages: Phase, cycle: bool = False) -> Middleware:
    """Run one pass of the current phase a call. After the last, `cycle`, or stop the run."""
    if not stages or not all(isinstance(stage, Phase) for stage in stages):
        raise ConfigError("phases takes one or more phase(…)")
    if any(stage.length == float("inf") and not stage.until for stage in stages[:-1]):
        raise ConfigError("only the last phase may be left without a length")
    place, cycle = _Place(len(stages)), check_flag("cycle", cycle)

    def count(ctx: Any) -> int:
        unit = stages[place.index].unit
        return place.passes if unit == "iterations" else getattr(ctx, COUNTERS[unit])

    @combinator(
        *(stage.steps for stage in stages),
        exclusive=True,
        uses={"phases": place},
        detail="cycle=True" if cycle else "",
    )
    def phases(ctx: Any, run: Chain) -> None:
        if place.index < len(stages):
            if place.began is None:
                place.began = count(ctx)
            run.steps[place.index](ctx)
            place.passes += 1
            stage = stages[place.index]
            if stage.until(ctx) if stage.until else count(ctx) - place.began >= stage.length:
                place.index = (place.index + 1) % len(stages) if cycle else place.index + 1
                place.began = count(ctx) if place.index < len(stages) else None
        if place.index == len(stages):
            ctx.stop()

    return phases
