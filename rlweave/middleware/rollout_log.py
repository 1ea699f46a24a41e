"""What a collector logs: episodes, entries of `info`, and what `rlweave diagnose` goes by."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rlweave.envs import Codec, EnvManager, Step
from rlweave.envs.info import NAMES
from rlweave.framework import ConfigError, Metrics, OnlineRLContext, RlweaveWarning
from rlweave.framework.devices import to_device_of
from rlweave.framework.tree import leaf_at

_MARGIN = 0.01  # of an action's range. Within it, the action is at its bound.
_MOST_ELEMENTS = 32  # of an action, that are logged


def step_logger(env: Any, log: "InfoLog | None") -> Callable[[OnlineRLContext, Step], None]:
    """Counts and logs finished episodes, and `info`. A simulator's are read once for many steps."""

    def log_now(ctx: OnlineRLContext, step: Step) -> None:
        if log is not None:
            log.add(ctx.metrics, step)
        if step.ended is not None:
            ctx.env_episode += len(step.ended)
            ctx.metrics.add("episode/return", step.returns)
            ctx.metrics.add("episode/length", step.lengths)
            for group, returns in (step.group_returns or {}).items():
                ctx.metrics.add(f"{group}/episode/return", returns)

    def read(contexts: list[OnlineRLContext]) -> None:
        ctx, found = contexts[-1], env.report()
        ctx.env_episode += len(found.returns)
        episodes = {"episode/return": found.returns, "episode/length": found.lengths}
        for name, values in (episodes | found.figures).items():
            ctx.metrics.add(name, values)
        if log is not None:
            keys = {k for k in log.keys for x in found.figures if f"{x}.".startswith(f"info/{k}.")}
            log.see(keys, found.info_names, episodes=len(found.returns))

    return log_now if env.device is None else lambda ctx, step: ctx.metrics.later(read, ctx)


def rollout_logger(policy: Any, env: EnvManager) -> Callable[[Metrics, Any], None]:
    """Logs a rollout's rewards, the discount, and how each element of a Box action leans.

    `action_at_bound/K` is the share of the steps at the upper bound, less that at the lower.
    """
    leaves = Codec(env.action_space, is_action=True).leaves if len(env.groups) < 2 else []
    edges = []
    for leaf in (x for x in leaves if x.is_box and np.isfinite(x.bounds()).all()):
        low, high = (bound.astype(np.float32).ravel() for bound in leaf.bounds())
        margin = np.where(low < high, _MARGIN * (high - low), np.nan)  # a fixed one never counts
        edges.append((leaf.path, np.stack([low + margin, high - margin])))
    gamma = getattr(policy, "gamma", None)

    def log(metrics: Metrics, steps: Any) -> None:
        valid, reward = steps["valid"].reshape(-1), steps["reward"].reshape(-1)
        leans = []
        for path, edge in edges:
            action = leaf_at(steps["action"], path).reshape(len(valid), -1)
            low, high = to_device_of(edge, action)
            leans.append((((action >= high) * 1.0 - (action <= low) * 1.0) * valid[:, None]).sum(0))
        if env.device is None:
            _record(metrics, gamma, reward, valid, *leans)
        else:
            metrics.later(functools.partial(_read, metrics, gamma), [reward, valid, *leans])

    return log


def _read(metrics: Metrics, gamma: Any, rollouts: list[list[torch.Tensor]]) -> None:
    for parts in rollouts:
        flat = torch.cat([part.float() for part in parts]).numpy(force=True)  # one host read
        reward, valid, *leans = np.split(flat, np.cumsum([*map(len, parts)])[:-1])
        _record(metrics, gamma, reward, valid > 0, *leans)


def _record(metrics: Metrics, gamma: Any, reward: Any, valid: Any, *leans: Any) -> None:
    if not len(reward := reward[valid]):
        return
    metrics.add("rollout/reward", reward)
    if gamma is not None:
        metrics.add("rollout/gamma", gamma)
    for k, lean in enumerate([x for part in leans for x in part.tolist()][:_MOST_ELEMENTS]):
        metrics.add(f"action_at_bound/{k}", lean / len(reward))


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
