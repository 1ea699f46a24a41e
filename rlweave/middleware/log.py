"""Turns `ctx.metrics` into rows of numbers, and hands them to files, the terminal and sinks."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rlweave.cluster.group import Group
from rlweave.framework import ConfigError, Context, Middleware, middleware
from rlweave.framework.checkpoints import locked
from rlweave.framework.metrics import Metrics, Summary
from rlweave.framework.options import Count, check
from rlweave.middleware.display import Display
from rlweave.middleware.logfiles import LogFiles
from rlweave.middleware.sinks import WANDB_ID

Row = dict[str, float]
_TOTALS = ("env_step", "env_episode", "train_iter")
_RATES = ("speed/env_steps_per_second", "speed/episodes_per_second", "speed/updates_per_second")


def logger(
    folder: str | os.PathLike[str],
    *,
    env_steps: int = 1000,
    train_iters: int = 1000,
    spread: Sequence[str] = ("*/return", "rollout/reward"),
    sinks: Sequence[Callable[[Row], None]] = (),
    console: bool = True,
    overwrite: bool = False,
) -> Middleware:
    """Drain `ctx.metrics` into `metrics.jsonl`, TensorBoard, `log.txt` and a progress bar.

    A row holds the totals, the speeds, and each metric's mean since the row before. One is
    written on the first call, after each evaluation, at the end of a run, and:

    Args:
        env_steps: Each time this many steps have passed.
        train_iters: Each time this many updates have passed, while nothing is being collected.
        spread: Metrics that are logged as `_mean`, `_std`, `_min` and `_max`. `*` is any text.
        sinks: Callables that are given each row too, such as `wandb_sink(…)`.
        console: Show progress on standard error.
        overwrite: Replace another run's logs in the folder.
    """
    periods = check("env_steps", env_steps, Count), check("train_iters", train_iters, Count)
    spread = (spread,) if isinstance(spread, str) else tuple(spread)
    if callable(sinks) or not all(map(callable, sinks)):
        raise ConfigError("sinks must be a list of callables, each of which takes a row")
    log = _Log(Path(folder), periods, spread, sinks, console, overwrite)

    @middleware(
        reads="metrics",
        uses={"logger": log, **{f"sink_{k}": _Closer(sink) for k, sink in enumerate(sinks)}},
        during=log.during,
        on_finish=log.finish,
    )
    def logger(ctx: Context) -> None:
        if log.is_due(ctx):
            log.write(ctx)
        log.display.tick(ctx)

    return logger


class _Closer:
    """Lets the Task close a sink without making it a part of the run's state."""

    def __init__(self, sink: Any) -> None:
        self._sink = sink

    def close(self) -> None:
        getattr(self._sink, "close", lambda: None)()


class _Log:
    """Rows fall at counts, never at times, so a resumed run writes the same ones."""

    def __init__(
        self,
        folder: Path,
        periods: tuple[int, int],
        spread: Sequence[str],
        sinks: Sequence[Callable[[Row], None]],
        console: bool,
        overwrite: bool,
    ) -> None:
        self._folder, self._periods, self._spread, self._sinks = folder, periods, spread, sinks
        self._files = LogFiles(folder, overwrite)
        self.display = Display(folder / "log.txt", console)
        self._written: tuple[int, ...] | None = None  # the totals in the last row
        self._seen = (0, 0)  # steps and updates at the last call
        self._clock: tuple[float, tuple[int, ...]] | None = None
        self._group: Group | None = None
        self._is_leader = True

    def join_learners(self, group: Group) -> None:
        """The first writes the log, with the metrics of all."""
        self._group, self._is_leader = group, group.is_leader

    @contextmanager
    def during(self, ctx: Context) -> Iterator[None]:
        if not self._is_leader:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(locked(self._folder, "logs"))
            if self._files.require_room(ctx.iteration):
                for name in ("log.txt", WANDB_ID):
                    (self._folder / name).unlink(missing_ok=True)
            # Not at once: the checkpointer has yet to accept the folder.
            ctx.defer(lambda task: self._files.rewind(ctx.iteration))
            stack.enter_context(self.display.shown(ctx))
            self._clock = time.perf_counter(), _totals(ctx)
            yield

    def is_due(self, ctx: Any) -> bool:
        is_due = self._is_due_here(ctx)
        return bool(self._group.exchange("the logger", is_due)[0, 0]) if self._group else is_due

    def _is_due_here(self, ctx: Any) -> bool:
        now = steps, updates = getattr(ctx, "env_step", 0), getattr(ctx, "train_iter", 0)
        before, self._seen = self._seen, now
        is_scored = "eval/return" in ctx.metrics or getattr(ctx, "eval_value", None) is not None
        if self._written is None or is_scored:
            return True
        if steps != before[0]:
            return steps // self._periods[0] > self._written[0] // self._periods[0]
        if updates != before[1]:
            return updates - self._written[2] >= self._periods[1]
        return bool(ctx.metrics)  # a pipeline that counts only iterations

    def write(self, ctx: Context) -> None:
        metrics = self._summary(ctx)
        ctx.metrics.drain()
        self._written = _totals(ctx)
        if self._is_leader:
            self._files.append(row := self._row(ctx, ctx.iteration + 1, metrics))
            self._show(row)

    def finish(self, ctx: Context) -> None:
        """Write what is left, without draining it. If the run goes on, that row is taken back."""
        metrics = self._summary(ctx)
        if self._is_leader and (metrics or _totals(ctx) != (self._written or (0, 0, 0))):
            self._files.append(row := self._row(ctx, ctx.iteration, metrics), provisional=True)
            self._show(row)

    def _summary(self, ctx: Context) -> dict[str, Summary]:
        if self._group is None:
            return ctx.metrics.summary()
        total, part = Metrics(), Metrics()
        for state in self._group.gather("a row of the log", ctx.metrics.state_dict()):
            part.load_state_dict(state)
            total.merge(part)
        return total.summary()

    def _show(self, row: Row) -> None:
        self.display.update(row)
        for sink in self._sinks:
            sink(dict(row))

    def _row(self, ctx: Context, iteration: int, metrics: dict[str, Summary]) -> Row:
        row: Row = {"iteration": iteration}
        row |= {name: getattr(ctx, name) for name in _TOTALS if hasattr(ctx, name)}
        now, totals = time.perf_counter(), _totals(ctx)
        if self._clock is not None:
            then, earlier = self._clock
            for k, name in enumerate(_TOTALS):
                if name in row:
                    row[_RATES[k]] = (totals[k] - earlier[k]) / (now - then)
        self._clock = now, totals
        for name, summary in metrics.items():
            if any(fnmatchcase(name, pattern) for pattern in self._spread):
                row |= {f"{name}_{x}": getattr(summary, x) for x in ("mean", "std", "min", "max")}
            else:
                # A metric must not replace a total, which places the row on the x-axis.
                row[f"metrics/{name}" if name in row else name] = summary.mean
        return row

    def state_dict(self) -> dict[str, Any]:
        return {"written": self._written, "seen": self._seen, "files": self._files.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._written, self._seen = state["written"], state["seen"]
        self._files.load_state_dict(state["files"])


def _totals(ctx: Context) -> tuple[int, ...]:
    return tuple(getattr(ctx, name, 0) for name in _TOTALS)
