"""Those who play the other seats of a game: in evaluations, and in self-play."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rlweave.envs import EnvManager, Step
from rlweave.envs.agents.groups import Group, by_group, group_rows, joined
from rlweave.envs.agents.manager import AgentManager
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, Record, middleware
from rlweave.framework.batch import as_arrays
from rlweave.framework.given import own_name
from rlweave.framework.options import Count, Fraction, check
from rlweave.framework.tree import Tree
from rlweave.framework.user_code import import_target, is_target
from rlweave.middleware.collect import choose, follower
from rlweave.policies import Frozen, Team, load_policy
from rlweave.policies.core.fixed import Scripted

_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval evenly
_GAMES_FOR_EACH_RIVAL = 2  # in each world


def require_game(env: Any, who: str) -> None:
    if not isinstance(env, AgentManager) or len(env.seats) < 2:
        raise ConfigError(
            f"{who} is for a game with several players, and this environment has one; give a "
            "PettingZoo game, such as pettingzoo/pettingzoo.classic.tictactoe_v3"
        )


class Opponent:
    """Moves for some rows of a game: at random, by a function, or as a policy explores."""

    def __init__(self, given: Any, env: AgentManager, name: str | None = None) -> None:
        is_text = isinstance(given, str | PathLike)
        self._name, self._env = name or (str(given) if is_text else own_name(given)), env
        if isinstance(given, str) and is_target(given):
            given = import_target(given)
        elif is_text:
            if given != "random" and not Path(given).exists():
                raise ConfigError(
                    f"there is no opponent {self._name!r}; give random, self, a run's folder or "
                    "module:function"
                )
            given = None if given == "random" else load_policy(given)
        self._policy = given if hasattr(given, "collect") else None
        self._function, self._rng = given, np.random.default_rng(0)
        if self._policy is not None:
            fix = "give one from this game, with the same wrappers, groups and agent_index"
            require_fitting_spaces(f"the opponent {self._name}", given, env, fix)
        elif given is not None and (isinstance(given, type) or not callable(given)):
            raise ConfigError(
                f"the opponent {self._name} is no policy, and no function from an observation to "
                "an action"
            )
        self._follow = follower(self._policy, env)

    @contextmanager
    def playing(self, seed: int) -> Iterator[None]:
        """Games that begin inside this block depend only on the seed."""
        self._rng = np.random.default_rng([seed, 10])
        evaluating = getattr(self._policy, "evaluating", lambda seed: nullcontext())
        with evaluating(int(self._rng.integers(2**31))):
            yield

    def begin(self) -> None:
        if hasattr(self._policy, "reset"):
            self._policy.reset(np.ones(self._env.num_envs, bool))  # type: ignore[union-attr]

    def follow(self, step: Step) -> None:
        if self._follow:
            self._follow(step)

    def instead(self, action: Tree, rows: np.ndarray) -> Tree:
        """The actions, with its own in the flagged rows. Without any, all are random."""
        env, groups, mixed = self._env, self._env.groups, {}
        masks, obs = by_group(groups, env.action_mask), by_group(groups, env.obs)
        theirs = self._policy is not None and as_arrays(choose(self._policy, env, {})[1])
        for name, part in group_rows(groups, len(rows)).items():
            group, mask, own = groups[name], masks.get(name), rows[part].nonzero()[0]
            codec = group.actions
            if action is None:
                mixed[name] = codec.sample(self._rng, len(own), mask)
                continue
            ours = by_group(groups, as_arrays(action))[name]
            leaves = [np.array(x) for x in codec.from_tree(ours)]
            if self._policy is not None:
                moves = [x[own] for x in codec.from_tree(by_group(groups, theirs)[name])]
            elif self._function is None:
                legal = None if mask is None else mask[own]
                moves = codec.from_tree(codec.sample(self._rng, len(own), legal))
            else:
                moves = self._called(group, obs[name], mask, own)
            self._require_legal(group, moves, mask, own)
            for leaf, move in zip(leaves, moves, strict=False):
                leaf[own] = move
            mixed[name] = codec.to_tree(leaves)
        return joined(groups, mixed)

    def _called(self, group: Group, obs: Tree, mask: Any, rows: np.ndarray) -> list[np.ndarray]:
        if not len(rows):
            return []
        player, seen, moves = (
            Scripted(self._function, group, seed=self._rng),
            group.observations,
            [],
        )
        for row in rows.tolist():
            own = seen.nest([leaf[row].copy() for leaf in seen.from_tree(obs)])
            legal = None if mask is None else mask[row].copy()
            move = player.act(own, action_mask=legal, index=row % len(group.agents))
            try:
                moves.append(group.actions.read(move))
            except ConfigError as error:
                raise ConfigError(f"the opponent {self._name} chose {move!r}: {error}") from None
        return [np.stack(leaf) for leaf in zip(*moves, strict=True)]

    def _require_legal(self, group: Group, moves: Any, mask: Any, rows: np.ndarray) -> None:
        start, pairs = 0, zip(group.actions.leaves, moves if len(rows) else (), strict=False)
        for leaf, move in ((leaf, move) for leaf, move in pairs if not leaf.is_box):
            for chosen, first, size in zip(
                move.reshape(len(rows), -1).T, *leaf.choices(), strict=True
            ):
                legal = (
                    np.ones((len(rows), size), bool)
                    if mask is None
                    else mask[rows, start : start + size]
                )
                is_legal = (legal & (first + np.arange(size) == chosen[:, None])).any(1)
                if not is_legal.all():
                    k = int(is_legal.argmin())
                    raise ConfigError(
                        f"the opponent {self._name} chose {chosen[k]} for "
                        f"{group.agents[rows[k] % len(group.agents)]}, which is illegal; the legal "
                        f"actions were {(first + legal[k].nonzero()[0]).tolist()!s:.200}"
                    )
                start += size


def self_player(
    policy: Any,
    env: EnvManager,
    *,
    pool_size: int = 20,
    share: float = 0.5,
    env_steps: int = 1_000,
    seed: int = 0,
) -> Middleware:
    """Let the policy's past selves play against it. Give it to `collector` as `before_step`.

    The policy takes each seat in turn. A past self's rows are not `valid`, so nothing learns from
    them, and `episode/return` is the policy's own. The pool is saved with the run.

    Args:
        policy: A `Policy`, or a `Team` of those.
        pool_size: The most past selves to keep. When it is full, every other one is dropped and
            `env_steps` doubles, so that they span the whole run.
        share: Of the games, those against a past self. In the others it plays all seats.
        env_steps: Steps between two additions to the pool, at first.
        seed: Seeds the choice of past selves.
    """
    require_game(env, "self-play")
    assert isinstance(env, AgentManager)
    pool_size, share = check("pool_size", pool_size, Count), check("share", share, Fraction)
    learners, frozen = _frozen(policy)
    rival = Team(env, frozen) if isinstance(policy, Team) else frozen[""]
    pool = Record(weights=[], period=check("env_steps", env_steps, Count), due=0, round=-1)
    opponent, rng = Opponent(rival, env, "past self"), np.random.default_rng([seed, 11])

    def add_to_pool(now: int) -> None:
        if len(pool.weights) >= pool_size:
            pool.weights, pool.period = pool.weights[1::2], 2 * pool.period
        weights = {name: each.snapshot()["weights"] for name, each in learners.items()}
        pool.weights, pool.due = [*pool.weights, weights], now + pool.period

    @middleware(
        reads="action", writes="action.*", uses={"pool": pool, "rival": rival, "rival_draws": rng}
    )
    def self_player(ctx: OnlineRLContext) -> Iterator[None]:
        if ctx.env_step >= pool.due:
            add_to_pool(ctx.env_step)
        turns, seat = np.divmod(env.games, len(env.seats))
        if (now := int(env.games.max()) // (_GAMES_FOR_EACH_RIVAL * env.num_worlds)) != pool.round:
            pool.round, drawn = now, pool.weights[rng.integers(len(pool.weights))]
            for name, weights in drawn.items():
                frozen[name].load_weights(weights)
        if not env.steps_taken:
            opponent.begin()
        with env.seated(seat, turns * _GOLDEN % 1 < share) as to_act:
            ctx.action = opponent.instead(ctx.action, to_act())
            yield
        if env.last_step:
            opponent.follow(env.last_step)

    return self_player


def _frozen(policy: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """By group, the policies that learn, and a fixed copy of every one."""
    members = policy.policies if isinstance(policy, Team) else {"": policy}
    learners = {name: each for name, each in members.items() if hasattr(each, "learn")}
    copies = {k: Frozen(x) if k in learners else copy.deepcopy(x) for k, x in members.items()}
    return learners, copies
