"""Turns SIGINT and SIGTERM into a stop at the end of the iteration."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlweave.framework.context import Context

_ECHO_SECONDS = 0.25


@contextmanager
def stopping_on_signals(ctx: Context) -> Iterator[list[int]]:
    """Hold the first signal back until the block ends, in the list that it gives.

    A second one acts at once, unless it may be an echo: a scheduler signals every process of a
    job, and a launcher such as torchrun passes its own signal on.
    """
    if threading.current_thread() is not threading.main_thread():  # only it gets signals
        yield []
        return
    held, times = list[int](), list[float]()
    previous: dict[int, Any] = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if (handler := signal.getsignal(number)) is not None
    }

    def deliver(number: int, frame: Any) -> None:
        if callable(previous[number]):
            previous[number](number, frame)  # Python's own raises KeyboardInterrupt
        else:
            raise SystemExit(128 + number)

    def hold(number: int, frame: Any) -> None:
        times.append(time.monotonic())
        is_echo = number == signal.SIGTERM and times[-1] - times[0] < _ECHO_SECONDS
        if held and not is_echo and "TORCHELASTIC_RUN_ID" not in os.environ:
            deliver(number, frame)
        held.append(number)
        ctx.stop()

    for number in previous:
        signal.signal(number, hold)
    try:
        yield held
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if held:
        deliver(held[0], None)
