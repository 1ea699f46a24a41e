"""Hands one group's share of a collection to the middleware that train its policy."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rlweave.envs.agents.groups import group_rows, require_group
from rlweave.envs.agents.waiting import BY_GROUP
from rlweave.framework import ConfigError, Metrics, Middleware, OnlineRLContext, combinator
from rlweave.framework.dispatch import Chain
from rlweave.framework.tree import Tree, map_leaves
from rlweave.policies.core.team import Team


def for_group(team: Team, group: str, *steps: Middleware) -> Middleware:
    """Run `steps` on one group's trajectories, as if its agents were the only environments.

    What they log gets the group's name in front, as in `speaker/train/loss`.
    """
    if not isinstance(team, Team):
        raise ConfigError(f"for_group takes a Team and a group's name, not {type(team).__name__}")
    require_group(group, team.groups)

    @combinator(
        *steps,
        passes="one",
        reads="trajectories",
        gives={"trajectories": "trajectories"},
        detail=group,
    )
    def for_group(ctx: OnlineRLContext, run: Chain) -> None:
        whole, metrics = ctx.arrays("trajectories"), ctx.metrics
        ctx.trajectories = whole and _share(whole, team, group)
        ctx.metrics = _Prefixed(metrics, f"{group}/")
        try:
            run(ctx)
            ctx.metrics.settle()  # what was put off is this group's too
        finally:
            ctx.trajectories, ctx.metrics = whole, metrics

    return for_group


def for_each_group(policy: Any, updates: Callable[[Any], Iterable[Middleware]]) -> list[Middleware]:
    """`updates(policy)` or, for a `Team`, the updates of each of its policies that can learn."""
    if not isinstance(policy, Team):
        return list(updates(policy))
    learners = {name: each for name, each in policy.policies.items() if hasattr(each, "learn")}
    if len(policy) == 1:
        return [step for each in learners.values() for step in updates(each)]
    return [for_group(policy, name, *updates(each)) for name, each in learners.items()]


def _share(whole: dict[str, Tree], team: Team, group: str) -> dict[str, Tree]:
    if len(team) == 1:
        return dict(whole)
    rows = group_rows(team.groups, whole["valid"].shape[1])[group]
    flat = {name: field for name, field in whole.items() if name not in BY_GROUP}
    own = {name: whole[name][group] for name in BY_GROUP if group in whole.get(name, ())}
    return own | map_leaves(lambda leaf: np.ascontiguousarray(leaf[:, rows]), flat)


class _Prefixed(Metrics):
    """Passes what it is given on to other metrics, under longer names."""

    def __init__(self, outer: Metrics, prefix: str) -> None:
        super().__init__()
        outer.settle()
        self._outer, self._prefix, self._running = outer, prefix, outer._running

    def add(self, name: str, value: Any) -> None:
        self._outer.add(self._prefix + name, value)

    def set(self, name: str, value: Any) -> None:
        self._outer.set(self._prefix + name, value)
