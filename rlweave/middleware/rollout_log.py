"""What a collector logs of its steps, so that `rlweave diagnose` can say why a run fails."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlweave.envs import Codec, EnvManager
from rlweave.framework import Metrics
from rlweave.framework.devices import beside
from rlweave.framework.tree import leaf_at

_MARGIN = 0.01  # of an action's range. Within it, the action is at its bound.
_MOST_ELEMENTS = 32  # of an action, that are logged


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
            low, high = beside(edge, action)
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
