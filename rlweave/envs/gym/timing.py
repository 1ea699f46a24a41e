"""A time limit on environments that run in this process."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlweave.envs.errors import TimedOut
from rlweave.envs.gym.backend import Backend
from rlweave.framework.errors import ConfigError, EnvError

_MOST_SECONDS = 1e8  # the system's timers overflow


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raise `TimedOut` in the block after this long. It interrupts Python code and waiting."""
    if seconds is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            "only the main thread can time its own environments; set workers to 1 or more, or "
            "leave out timeout"
        )

    def ring(*_: Any) -> None:
        raise TimedOut(f"gave no answer in {seconds:g} s (if it is only slow, raise the time-out)")

    handler, start = signal.signal(signal.SIGALRM, ring), time.monotonic()
    left, interval = signal.setitimer(signal.ITIMER_REAL, min(seconds, _MOST_SECONDS))
    try:
        yield
    except TimedOut as error:
        raise EnvError(f"the environments {error}") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if left:  # the program has an alarm of its own
            left = max(left - (time.monotonic() - start), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def timed(backend: Backend, seconds: float) -> Backend:
    """The backend, with a deadline on each reset, step and call."""
    for name in ("reset", "step", "call", "set_parameters"):
        setattr(backend, name, deadline(seconds)(getattr(backend, name)))
    return backend
