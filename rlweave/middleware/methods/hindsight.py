"""Hindsight experience replay (Andrychowicz et al., NeurIPS 2017, arXiv:1707.01495)."""

import warnings
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from rlweave.data.fields import flags
from rlweave.data.replay import ReplayBuffer
from rlweave.envs.goals import GoalRules
from rlweave.framework import ConfigError, Middleware, RlweaveWarning, middleware
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.options import Fraction, Natural, check
from rlweave.framework.tree import Tree, map_leaves
from rlweave.middleware.reward import require_fields

GoalStrategy = Literal["future", "final"]

_RELABELED = ("obs.desired_goal", "next_obs.desired_goal", "reward", "terminated")


def goal_relabeler(
    buffer: ReplayBuffer,
    env: gym.Env,
    *,
    share: float = 0.8,
    strategy: GoalStrategy = "future",
    seed: int = 0,
) -> Middleware:
    """Give a share of `train_data` goals that their episodes went on to achieve (HER).

    Put it between `data_fetcher(buffer, …)` and the trainer. Those rows' `reward` and `terminated`
    are worked out again. The buffer and the logged returns stay as they were.

    Args:
        env: A goal environment of its own, such as `gymnasium.make(ID)`. Only its `compute_reward`
            and, if it has one, its `compute_terminated` are used.
        share: Each row's chance of a new goal. The paper's k is share / (1 − share).
        strategy: The goal that its own or any later step achieved, or the one that the last did.
        seed: Seeds the choice of rows and goals.
    """
    rules, share = GoalRules(env), check("share", share, Fraction)
    is_final = check("strategy", strategy, GoalStrategy) == "final"
    rng = np.random.default_rng([check("seed", seed, Natural), 1707])
    if not isinstance(buffer, ReplayBuffer):
        raise ConfigError(
            f"goal_relabeler looks ahead in one ReplayBuffer, not in a {type(buffer).__name__}"
        )
    if buffer.n_step > 1:
        raise ConfigError(
            "goals cannot be relabelled in n-step returns, whose later actions were chosen for "
            "the old goal; set n_step to 1"
        )

    @middleware(
        reads="train_data",
        writes=[*(f"train_data.{leaf}" for leaf in _RELABELED), "metrics"],
        uses={"buffer": buffer, "goal_env": env, "goal_sampler": rng},
        detail=f"{strategy}, share={share:g}",
    )
    def goal_relabeler(ctx: Any) -> None:
        if ctx.train_data is None:
            return
        data = as_arrays(ctx.train_data)
        require_fields("goal_relabeler", data, "obs", "next_obs", "reward", "terminated")
        chances, fractions = rng.random((2, len(data["reward"])))
        if is_final:
            fractions.fill(1.0)
        goals = buffer.look_ahead(data, "next_obs.achieved_goal", fractions)
        _require_own_rewards(rules, data)
        if len(rows := np.flatnonzero(chances < share)):
            data = _with_goals(rules, data, rows, _at(goals, rows))
            ctx.train_data = as_batch(data)
            ctx.metrics.add("hindsight/reward", float(data["reward"][rows].mean()))

    return goal_relabeler


def _with_goals(rules: GoalRules, data: Tree, rows: np.ndarray, goals: Tree) -> Tree:
    """A copy of `data` in which these rows were steps towards `goals`."""

    def put(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        column = old.copy()
        column[rows] = new
        return column

    achieved, _, info = _outcomes(data, rows)
    changes: Tree = {
        side: {**data[side], "desired_goal": map_leaves(put, data[side]["desired_goal"], goals)}
        for side in ("obs", "next_obs")
    }
    changes["reward"] = put(data["reward"].astype(np.float32), rules.rewards(achieved, goals, info))
    terminated = flags("terminated", data["terminated"]).copy()
    ended = rows[terminated[rows]]
    if rules.knows_termination:
        # An end that the old goal does not explain, such as a fall, is an end under any goal.
        terminated[ended] = ~rules.terminations(*_outcomes(data, ended))
        terminated[rows] |= rules.terminations(achieved, goals, info)
    elif len(ended):
        _warn_of_ends_at_the_goal(rules, *_outcomes(data, ended))
    return {**data, **changes, "terminated": terminated.astype(data["terminated"].dtype)}


def _at(tree: Tree, rows: Any) -> Tree:
    return map_leaves(lambda column: column[rows], tree)


def _outcomes(data: Tree, rows: Any) -> tuple[Tree, Tree, Tree]:
    """What the environment judged these steps by: achieved goal, desired goal and info."""
    reached = data["next_obs"]
    parts = reached["achieved_goal"], reached["desired_goal"], data.get("info", {})
    return _at(parts[0], rows), _at(parts[1], rows), _at(parts[2], rows)


def _require_own_rewards(rules: GoalRules, data: Tree) -> None:
    """Otherwise old and new rewards would mean different things, in one batch."""
    stored, computed = data["reward"], rules.rewards(*_outcomes(data, slice(None)))
    odd = np.flatnonzero(abs(stored - computed) > 1e-3 * (1 + abs(stored)))
    if len(odd) > 1 + len(stored) // 10:  # rounding to float32 may flip one on a goal's very edge
        raise ConfigError(
            f"compute_reward gives {computed[odd[0]]:g} for a step whose stored reward is "
            f"{stored[odd[0]]:g}, and differs in {len(odd)} of {len(stored)}; leave out what "
            "changes rewards or goals before they are stored, or change them after goal_relabeler"
        )


def _warn_of_ends_at_the_goal(rules: GoalRules, achieved: Tree, desired: Tree, info: Tree) -> None:
    if (rules.rewards(achieved, desired, info) == rules.rewards(achieved, achieved, info)).any():
        warnings.warn(
            "an episode terminated at its goal, and will count as terminated under other goals "
            "too; give the environment compute_terminated(achieved_goal, desired_goal, info)",
            RlweaveWarning,
            stacklevel=2,
        )
