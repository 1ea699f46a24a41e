"""What may come out of an environment, and the error to raise for it."""

import os
import traceback
from contextlib import suppress
from typing import Any

from rlweave.framework.errors import SIGNAL_CODES, EnvError, RlweaveError


class TimedOut(BaseException):
    """Raised inside an environment, whose own `except Exception` must not catch it."""


FAILURES = (Exception, SystemExit, TimedOut)  # what may come out of an environment


def failure(what: str, error: BaseException) -> BaseException:
    """The error to raise for one of `FAILURES`. `what` is such as "environment 3 failed"."""
    if isinstance(error, SystemExit) and error.code in SIGNAL_CODES:
        return SystemExit(error.code)  # a signal's handler ran while the environment did
    if isinstance(error, RlweaveError):  # our own check, so its place is of no interest
        return EnvError(f"{what}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, TimedOut) else -1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    if isinstance(error, SystemExit):
        return EnvError(f"{what}: {error!r} at {place}; an environment must not end the program")
    return EnvError(f"{what} ({type(error).__name__} at {place}): {error}")


def close_env(env: Any) -> None:
    with suppress(SystemExit):  # some games quit their window in this way
        env.close()
