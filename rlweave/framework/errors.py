"""The errors that rlweave raises on purpose. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any

SIGNAL_CODES = (130, 143)  # of a `SystemExit` that SIGINT or SIGTERM has caused


class RlweaveError(Exception):
    """The base of all of them. The command line prints these without a traceback."""


class ConfigError(RlweaveError, ValueError):
    """An argument, option or file that cannot be used."""


class WiringError(RlweaveError):
    """A pipeline that cannot work as it is ordered or written."""


class StateError(RlweaveError):
    """Saved state that does not fit what it is loaded into."""


class CheckpointError(RlweaveError):
    """A run folder or checkpoint that cannot be read or written."""


class EnvError(RlweaveError):
    """An environment failed, hung or broke its own contract."""


class ClusterError(RlweaveError):
    """A Ray cluster that cannot be reached, is too small, or keeps losing its workers."""


class NonFiniteError(RlweaveError, FloatingPointError):
    """A NaN or an infinity in the data or in an update."""


class MissingExtraError(RlweaveError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, extra: str, purpose: str) -> "MissingExtraError":
        return cls(f'{purpose} needs the {extra!r} extra; run: pip install "rlweave[{extra}]"')


class RlweaveWarning(UserWarning):
    """The run goes on, but not quite as asked."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError.of(extra, purpose) from error


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest right one, or else all of them."""
    names = list(known)
    by_plain = {_plain(each): each for each in names}
    if nearest := difflib.get_close_matches(_plain(name), by_plain, n=1):
        return f"did you mean {by_plain[nearest[0]]!r}?"
    return f"choose from {', '.join(names)}"


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")
