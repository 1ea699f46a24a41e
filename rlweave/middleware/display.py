"""What a person sees of a run: a progress bar or plain lines, and log.txt."""

import html
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rlweave.framework import Context
from rlweave.framework.metrics import score_text

_Bar = Callable[[int, int | None, str], None]  # shows the count, the limit and the status
_BAR_SECONDS, _LINE_SECONDS = 0.2, 5.0
_UNITS = {"env_step": "steps", "train_iter": "updates", "iteration": "iterations"}
_SHOWN = {
    "pair accuracy": "reward/pair_accuracy",
    "return": "episode/return_mean",
    "eval": "eval/return_mean",
}


class Display:
    def __init__(self, path: Path, console: bool) -> None:
        self._path, self.console = path, console
        self._text: logging.Logger | None = None
        self._bar: Any = None
        self._latest: dict[str, float] = {}
        self._limits: dict[str, int] = {}
        self._marks: deque[tuple[float, dict[str, int]]] = deque(maxlen=50)
        self._next_mark = self._next_line = 0.0

    @contextmanager
    def shown(self, ctx: Context) -> Iterator[None]:
        from ditk.logging import LoggingFileHandler, LoggingTerminalHandler

        # A logger of its own, outside the process's tree of loggers, so that runs stay apart.
        self._text = logging.Logger("rlweave")
        self._marks.clear()
        self._next_line = 0.0
        ctx.defer(lambda task: setattr(self, "_limits", task.limits))
        if self._path.is_symlink():  # in a received folder it may lead to any file
            self._path.unlink()
        with ExitStack() as stack:
            file = stack.enter_context(closing(LoggingFileHandler(self._path, encoding="utf-8")))
            file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            self._text.addHandler(file)
            if self.console and _is_in_notebook():
                self._bar = _notebook_bar()
            elif self.console and sys.stderr.isatty():
                self._bar = stack.enter_context(_terminal_bar())
            elif self.console:
                self._text.addHandler(LoggingTerminalHandler())
            try:
                yield
                self._next_mark = self._next_line = 0.0
                self.tick(ctx)
            finally:
                self._text = self._bar = None

    def update(self, row: dict[str, float]) -> None:
        self._latest.update(row)

    def tick(self, ctx: Context) -> None:
        now = time.monotonic()
        if now < self._next_mark or self._text is None:
            return
        self._next_mark = now + _BAR_SECONDS
        counts = {name: getattr(ctx, name) for name in _UNITS if hasattr(ctx, name)}
        self._marks.append((now, counts))
        # Follow the limit that is nearest to being reached.
        shares = {name: counts[name] / max(limit, 1) for name, limit in self._limits.items()}
        unit = max(shares, key=lambda name: shares[name], default=next(iter(counts)))
        done, total = counts[unit], self._limits.get(unit)
        status = self._status(unit, done, total)
        if self._bar is not None:
            self._bar(done, total, status)
        if now >= self._next_line:
            self._next_line = now + _LINE_SECONDS
            line = {"msg": status, "levelno": logging.INFO, "levelname": "INFO"}
            self._text.handle(logging.makeLogRecord(line))  # with no file's name beside it

    def _status(self, unit: str, done: int, total: int | None) -> str:
        parts = [f"{done:,}{f'/{total:,}' if total else ''} {_UNITS[unit]}"]
        for label, name in _SHOWN.items():
            if (value := self._latest.get(name)) is not None:
                parts.append(f"{label} {score_text(value, ',.0f' if abs(value) >= 100 else '.2f')}")
        (then, before), now = self._marks[0], self._marks[-1][0]
        if done > before[unit]:
            speed = (done - before[unit]) / (now - then)
            parts.append(f"{speed:,.{0 if speed >= 10 else 2}f}/s")
            if total and done < total:
                parts.append(f"{timedelta(seconds=round((total - done) / speed))} left")
        return "  ".join(parts)


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def _notebook_bar() -> _Bar:
    """Plain HTML, which needs no widgets and stays in the saved notebook."""
    from IPython.display import display

    place = display({"text/plain": "starting"}, raw=True, display_id=True)

    def show(done: int, total: int | None, status: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress> ' * bool(total)
        place.update({"text/plain": status, "text/html": bar + html.escape(status)}, raw=True)

    return show


@contextmanager
def _terminal_bar() -> Iterator[_Bar]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    console = Console(stderr=True)
    console.width -= 3  # room for the "^C" that Ctrl-C echoes, which would wrap the line
    bar = Progress(
        BarColumn(bar_width=24),
        status,
        console=console,
        auto_refresh=False,
        redirect_stdout=sys.stdout.isatty(),  # or piped prints would land on standard error
    )
    task = bar.add_task("starting", total=None)
    with bar:
        yield lambda done, total, status: bar.update(
            task, completed=done, total=total, description=status, refresh=True
        )
