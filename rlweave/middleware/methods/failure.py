"""Tells failed episodes from the others, and counts them."""

import pkgutil
import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from rlweave.data.fields import typed
from rlweave.envs.values import info_flags
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, RlweaveWarning, middleware
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.state import Record
from rlweave.framework.tree import map_leaves

Predicate = Callable[[dict[str, Any]], Any]

_PATIENCE = 20  # episodes


def failure_detector(failure: str | Predicate) -> Middleware:
    """Add `failed` to the transitions, true at the last step of each failed episode.

    It logs `episode/failure`, the share of episodes that failed, and the total `episode/failures`.

    Args:
        failure: A key of `info` that is true at that step, which the collector must keep. Or a
            predicate, or its name as `module:function`. That is given each episode's last
            transition, as a dict of NumPy values.
    """
    keys = failure_info_keys(failure)
    predicate = _flagged_by(keys[0]) if keys else _resolved(failure)
    counts = Record(failures=0, episodes=0, has_seen_key=not keys)

    def marks(data: dict[str, Any], ctx: OnlineRLContext) -> np.ndarray:
        data = typed(data)
        if ctx.data_device is not None and not data["valid"].all():
            raise ConfigError(
                "failures are told by each episode's last transition, and this simulator gives "
                "no last observation; turn that on in it"
            )
        failed = np.zeros_like(data["valid"])
        for place in np.argwhere((data["terminated"] | data["truncated"]) & data["valid"]):
            last = map_leaves(itemgetter(tuple(place)), data)
            failed[tuple(place)] = verdict = _checked(predicate(last))
            ctx.metrics.add("episode/failure", float(verdict))
            counts.failures += verdict
            counts.episodes += 1
            counts.has_seen_key = counts.has_seen_key or not np.isnan(last["info"][keys[0]]).all()
            if counts.episodes == _PATIENCE and not counts.has_seen_key:
                warnings.warn(
                    f"{_PATIENCE} episodes have ended without info[{keys[0]!r}], so none counts "
                    "as a failure; name the environment's own key, or a predicate",
                    RlweaveWarning,
                    stacklevel=3,
                )
        return failed

    @middleware(
        reads="trajectories|episodes",
        writes=("trajectories.failed", "episodes.failed", "metrics"),
        consumes=("trajectories", "episodes"),
        uses={"failure_counts": counts},
    )
    def failure_detector(ctx: OnlineRLContext) -> None:
        if (data := ctx.arrays("trajectories")) is not None:
            ctx.trajectories = {**data, "failed": marks(data, ctx)}
        for episode in ctx.episodes or ():
            episode.failed = as_batch(marks(as_arrays(episode), ctx))
        ctx.metrics.set("episode/failures", counts.failures)

    return failure_detector


def failure_info_keys(failure: str | Predicate) -> list[str]:
    """The `info_keys` that a collector must keep for `failure_detector(failure)`."""
    return [failure] if isinstance(failure, str) and ":" not in failure else []


def _flagged_by(key: str) -> Predicate:
    def is_flagged(last: dict[str, Any]) -> Any:
        if key not in last.get("info", ()):
            raise ConfigError(
                f"the transitions hold no info[{key!r}]; give the collector info_keys=[{key!r}]"
            )
        return info_flags(key, np.asarray(last["info"][key])[None])[0] == 1

    return is_flagged


def _resolved(failure: Any) -> Predicate:
    try:
        predicate = pkgutil.resolve_name(failure) if isinstance(failure, str) else failure
    except (ImportError, AttributeError, ValueError, SystemExit) as error:
        raise ConfigError(
            f"cannot import the failure predicate {failure!r} ({error}); name it as module:function"
        ) from error
    if not callable(predicate):
        raise ConfigError(f"failure must be an info key or a predicate, and {failure!r} is neither")
    return predicate


def _checked(verdict: Any) -> bool:
    if not isinstance(verdict, bool | np.bool_):
        raise ConfigError(
            f"a failure is one True or False for each episode, not {verdict!r}; fix the "
            "predicate, or name an info key that holds one flag"
        )
    return bool(verdict)
