"""Logs entries of `info`, and says which of them never appear."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlweave.envs import Step
from rlweave.envs.info import NAMES
from rlweave.framework import ConfigError, Metrics, RlweaveWarning

_PATIENCE = 20  # episodes
_MOST_NAMES = 50


class InfoLog:
    """What a collector does for `log_info`. Nothing in it affects a result, so it is not saved."""

    def __init__(self, keys: Sequence[str], *, warns: bool = True) -> None:
        self.keys = (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
        for key in self.keys:
            if not isinstance(key, str) or key in ("", NAMES):
                raise ConfigError(f"{key!r} is no key of info; give one such as 'cost' or 'a.b'")
        self.wanted = (*self.keys, NAMES)  # of each step; the names only while a key is missing
        self._found: set[str] = set()
        self._names: set[str] = set()
        self._warns, self._episodes, self._has_stepped = warns, 0, False

    def add(self, metrics: Metrics, step: Step) -> None:
        """Log a step that was asked for `wanted`."""
        assert step.info is not None
        rows = np.flatnonzero(step.transition["valid"]).tolist()
        ended = set() if step.ended is None else set(step.ended.tolist())
        if len(step.transition["valid"]) > step.count:  # agents, whose episodes end one by one
            is_last = step.transition["terminated"] | step.transition["truncated"]
            ended = set(np.flatnonzero(is_last).tolist()) & set(rows)
        found = set()
        for key in self.keys:
            column = step.info[key]
            for i in (i for i in rows if column[i] is not None):
                found.add(key)
                _log(metrics, key, column[i], i in ended)
        if NAMES in self.wanted:
            names = {name for i in rows for name in step.info[NAMES][i] or ()}
            self.see(found, names, episodes=len(ended))

    def seen(self) -> tuple[list[str], list[str]]:
        """For `see` in another process: the keys that were found, and all the names."""
        return sorted(self._found), sorted(self._names)

    def see(self, found: Any, names: Any, *, episodes: int) -> None:
        self._found.update(found)
        self._names.update(names)
        self._episodes, self._has_stepped = self._episodes + episodes, True
        if self._episodes >= _PATIENCE or self._found.issuperset(self.keys):
            self.report()
            self.wanted = self.keys

    def report(self, *_: Any) -> None:
        """Warn, once, of the keys that have not appeared."""
        missing = [repr(key) for key in self.keys if key not in self._found]
        if missing and self._warns and self._has_stepped:
            self._warns, names = False, sorted(self._names)
            given = ", ".join(names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES)
            warnings.warn(
                f"info has had no {' and no '.join(missing)} so far, after {self._episodes} "
                f"finished episodes, so that is not logged. It has had: {given or 'nothing'}",
                RlweaveWarning,
                stacklevel=2,
            )


def _log(metrics: Metrics, key: str, value: Any, is_last: bool) -> None:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            _log(metrics, f"{key}.{name}", inner, is_last)
    elif value is not None:
        if (array := np.asarray(value)).dtype.kind not in "biuf":
            raise ConfigError(
                f"info[{key!r}] is {array.tolist()!r:.80}, which cannot be logged; name only "
                "entries that hold numbers or flags"
            )
        for number in array.astype(float).ravel().tolist():
            metrics.add(f"info/{key}", number)
            if is_last:
                metrics.add(f"final_info/{key}", number)
