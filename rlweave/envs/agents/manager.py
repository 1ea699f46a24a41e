"""The manager of worlds with several agents: each agent is a row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlweave.envs.agents.groups import (
    INDEX,
    STATE,
    Group,
    by_group,
    group_rows,
    joined,
    joint_space,
)
from rlweave.envs.agents.waiting import WaitingRows
from rlweave.envs.agents.world import MASKED, PRESENT, REWARD, TERMINATED, TRUNCATED
from rlweave.envs.gym.backend import View, unsteady_mask
from rlweave.envs.gym.checks import Checks
from rlweave.envs.manager import USUAL_MASK_KEY, EnvManager, Step
from rlweave.envs.values import stack_info
from rlweave.framework.errors import ConfigError, EnvError
from rlweave.framework.tree import Tree, map_leaves


@dataclass(slots=True)
class _Episodes:
    """The agents' running episodes, as arrays [world, agent]."""

    present: np.ndarray
    ids: np.ndarray
    steps: np.ndarray
    returns: np.ndarray  # since the world's episode began
    has_acted: np.ndarray  # in that time


class AgentManager(EnvManager):
    """Rows come group by group, then world by world. An absent agent's row is not `valid`.

    With several groups, observations, actions and masks are dicts with each group's own rows.
    `worlds` steps, saves and restores the environments, with one row for each.

    Attributes:
        seats: The sides of a game, as flags [seat, agent]: the groups, or a lone group's agents.
    """

    takes_turns = False

    def __init__(
        self, worlds: EnvManager, *, mask_key: str | None, team_reward: str | None
    ) -> None:
        self.groups = groups = worlds.observation_space.groups
        self.observation_space = joint_space(groups, "observation_space")
        self.action_space = joint_space(groups, "action_space")
        self.step_limit, self.sources = worlds.step_limit, worlds.sources
        self._worlds, self._mask_key, self._team_reward = worlds, mask_key, team_reward
        self._shape = worlds.num_envs, sum(len(group.agents) for group in groups.values())
        self.num_envs = self._shape[0] * self._shape[1]
        self._columns = group_rows(groups, self._shape[1])
        self._parts = {k: _Rows(x, worlds.num_envs, mask_key) for k, x in groups.items()}
        places = np.arange(self.num_envs).reshape(self._shape)
        self._order = np.concatenate([places[:, x].ravel() for x in self._columns.values()])
        self._rng = np.random.default_rng([self.seed, 7])
        self._seen: tuple[Tree, Any] | None = None  # the current observations and masks
        self._masked: list[str] | None = None  # the groups that have masks in `info`
        self._info_shapes: dict[str, tuple[int, ...]] = {}
        self._episodes_begun, self._is_scoring = 0, False
        self._waiting = WaitingRows(group_rows(groups, self.num_envs), self.num_envs)
        self._changes: dict[str, np.ndarray] = {}  # that the last step makes to the waiting rows
        self.seats = np.eye(self._shape[1], dtype=bool)
        if len(groups) > 1:
            self.seats = np.stack([self.seats[x].any(0) for x in self._columns.values()])
        self._scored: Any = None  # and the rivals: flags [world, agent], inside `seated`
        self._rivals: Any = None
        self._outcomes: dict[str, np.ndarray] = {}  # by key, the least that an agent ended with

    @property
    def seed(self) -> int:
        return self._worlds.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._worlds.seed = seed

    @property
    def num_worlds(self) -> int:
        return self._shape[0]

    @property
    def steps_taken(self) -> int:
        return self._worlds.steps_taken

    @property
    def obs(self) -> Tree:
        return (self._seen or self._begin())[0]

    @property
    def action_mask(self) -> Any:
        return (self._seen or self._begin())[1]

    def reset(self, *, episode: int = 0) -> None:
        self._seen = None
        self._worlds.reset(episode=episode)
        self._begin()

    def forget(self) -> None:
        self._worlds.forget()
        self._seen, self._masked, self._episodes_begun = None, None, 0

    def _begin(self) -> tuple[Tree, Any]:
        shown = self._worlds.obs
        present = shown["status"][..., PRESENT] > 0
        if self._masked is None:
            # A group that has yet to appear may turn out to have masks.
            gives = shown["status"][..., MASKED] > 0
            columns = {name: self._columns[name] for name in shown.get("masks", ())}
            self._masked = [
                name for name, x in columns.items() if gives[:, x].any() or not present[:, x].any()
            ]
        no, zeros = np.zeros_like(present), np.zeros(self._shape, np.int64)
        self._episodes = _Episodes(no, zeros, zeros, np.zeros(self._shape), no)
        self._admit(present, no)
        self._waiting.clear()
        self._outcomes = {}
        seen = self._view(shown, "obs", present)
        if seen[1] is None and self._mask_key not in (None, USUAL_MASK_KEY):
            raise ConfigError(
                f"mask_key is {self._mask_key!r}, but no agent has a mask for discrete actions "
                "under that key, in its observation or its info from reset; check its spelling"
            )
        self._seen = seen
        return seen

    def _admit(self, present: np.ndarray, goes_on: np.ndarray) -> None:
        """Begin an episode for each agent that is present and does not go on with one."""
        own = self._episodes
        own.present, own.steps = present, (own.steps + 1) * goes_on
        if count := int(np.count_nonzero(is_new := present & ~goes_on)):
            first = (self.seed % 2**23 << 40) + self._episodes_begun
            own.ids, self._episodes_begun = own.ids.copy(), self._episodes_begun + count
            own.ids[is_new] = np.arange(first, first + count)

    def _view(self, shown: Tree, field: str, live: np.ndarray) -> tuple[Tree, Any]:
        """Observations and masks in rows. `live` flags the agents that will act on them."""
        obs, masks = {}, {}
        for name, part in self._parts.items():
            columns, mask = self._columns[name], None
            if name in (self._masked or ()):
                mask = shown["masks"][name]
            elif part.has_choices and shown["status"][:, columns, MASKED].any():
                raise unsteady_mask(self._mask_key)
            obs[name], mask = part.view(shown, name, mask, field, live[:, columns].ravel())
            if mask is not None:
                masks[name] = mask
        return joined(self.groups, obs), joined(self.groups, masks)

    def _rows(self, table: np.ndarray) -> np.ndarray:
        return table.ravel()[self._order]

    def step(
        self, action: Tree, *, info_keys: Sequence[str] = (), raw_keys: Sequence[str] = ()
    ) -> Step:
        self._worlds._require_open()
        mask, ran = self.action_mask, self._checked(action)
        keys = dict.fromkeys((*info_keys, *raw_keys))
        wanted = [f"{agent}.{key}" for key in keys for agent in range(self._shape[1])]
        self._seen = None
        step = self._worlds.step(
            {name: map_leaves(self._by_world, x) for name, x in ran.items()}, raw_keys=wanted
        )
        transition, reward, took_part = self._advance(step, joined(self.groups, ran), mask)
        result = Step(transition, step.count, info={key: self._info(step, key) for key in keys})
        if info_keys:
            given, shapes = result.info or {}, self._info_shapes
            transition["info"] = {key: stack_info(key, given[key], shapes) for key in info_keys}
        self._score(result, step, reward, took_part)
        self._next(step)
        return result

    def _advance(self, step: Step, action: Tree, mask: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """The rows' transition, and by world and agent the rewards and who has taken part."""
        own, world = self._episodes, step.transition
        status = world["next_obs"]["status"]
        acted = own.present & world["valid"][:, None]  # a failed worker's step is no transition
        terminated = status[..., TERMINATED] > 0
        truncated = (status[..., TRUNCATED] > 0) | (own.present & ~acted)
        self._goes_on = acted & ~(terminated | truncated)
        self._reached = self._view(world["next_obs"], "next_obs", self._goes_on)
        has_acted = (own.has_acted | acted) & world["valid"][:, None]
        reward = status[..., REWARD] * has_acted
        learned = self._learned_from(reward, acted) * has_acted
        fields = self._fields(self._reached, learned * acted, terminated, truncated, acted)
        fields |= {"action": action} | ({} if mask is None else {"action_mask": mask})
        late, is_over = learned * ~acted, (world["terminated"] | world["truncated"])[:, None]
        self._waiting.is_needed |= bool(late.any())
        self._changes = {
            "late": late,
            "leaves": acted & ~self._goes_on & ~is_over,
            "is_due": is_over,
        }
        return fields, reward, acted

    def _fields(self, reached: tuple[Tree, Any], *tables: np.ndarray) -> dict[str, Tree]:
        """The tables are the rewards, the two end flags, and where there is a transition."""
        own, (reward, terminated, truncated, valid) = self._episodes, tables
        found = {"reward": reward, "terminated": terminated, "truncated": truncated}
        found["valid"] = valid if self._rivals is None else valid & ~self._rivals
        found |= {"episode_id": own.ids, "episode_step": own.steps}
        fields = {"next_obs": reached[0]} | {name: self._rows(x) for name, x in found.items()}
        return fields if reached[1] is None else fields | {"next_action_mask": reached[1]}

    def _next(self, step: Step) -> None:
        shown, own = self._worlds.obs, self._episodes
        self._admit(shown["status"][..., PRESENT] > 0, self._goes_on)
        self._seen = self._reached if self._goes_on.all() else self._view(shown, "obs", own.present)
        self._changes["is_due"] = self._changes["is_due"] | own.present

    def restarted(self, step: Step) -> Any:
        return None if self._goes_on.all() else self._rows(~self._goes_on)

    @property
    def games(self) -> np.ndarray:
        """For each world, the number of the episodes that began before its own."""
        _ = self.obs
        return self._worlds.episode_numbers  # type: ignore[attr-defined]

    @contextmanager
    def seated(
        self, seat: np.ndarray, has_rivals: Any = True
    ) -> Iterator[Callable[[], np.ndarray]]:
        """Inside this block, a world's return is that of its `seat`, one of `seats`.

        Where it `has_rivals`, the other seats' rows are not `valid`. It gives a function that flags
        those of them that are to act.
        """
        self._scored = self.seats[seat]
        self._rivals = rivals = ~self._scored & np.reshape(has_rivals, (-1, 1))
        try:
            yield lambda: self._rows(rivals & self._episodes.present)
        finally:
            self._scored = self._rivals = None

    def completed(
        self, transition: dict[str, Tree], gammas: Mapping[str, float]
    ) -> dict[str, Tree]:
        if not self._waiting.is_needed:
            return transition
        changes = {name: self._rows(table) for name, table in self._changes.items()}
        return self._waiting.exchanged(transition, gammas, **changes)

    def _checked(self, action: Tree) -> dict[str, Tree]:
        given = by_group(self.groups, action)
        if not isinstance(given, dict) or given.keys() != self._parts.keys():
            raise EnvError(f"an action needs a field for each group: {', '.join(self._parts)}")
        return {k: x.actions.to_tree(x.checks.action(given[k])) for k, x in self._parts.items()}

    def _by_world(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(self._shape[0], -1, *leaf.shape[1:])

    def _info(self, step: Step, key: str) -> list[Any]:
        agents, given = self._shape[1], step.info or {}
        return [given[f"{k % agents}.{key}"][k // agents] for k in self._order.tolist()]

    def _learned_from(self, reward: np.ndarray, acted: np.ndarray) -> np.ndarray:
        if self._team_reward is None or self._is_scoring:
            return reward
        shared = np.zeros_like(reward)
        for team in self._columns.values() if self._team_reward == "group" else [slice(None)]:
            shared[:, team] = (reward[:, team].sum(1) / acted[:, team].sum(1).clip(1))[:, None]
        return shared

    def _score(self, result: Step, step: Step, reward: np.ndarray, acted: np.ndarray) -> None:
        """An episode's return is the mean over the agents that have acted in it."""
        own = self._episodes
        before = own.returns, own.has_acted
        own.returns, own.has_acted = own.returns + reward, own.has_acted | acted
        if step.ended is None and not self._is_scoring:
            return
        scored = True if self._scored is None else self._scored
        counts = own.has_acted & scored
        mean = np.nan_to_num(_mean(own.returns, counts))
        means = [_mean(own.returns[:, x], counts[:, x]) for x in self._columns.values()]
        if self.takes_turns and self._scored is None and not self._is_scoring:
            mean = np.nan_to_num(_mean(own.returns, counts & self.seats[0]))  # all is often 0
        if self._is_scoring:
            ends = result.transition["terminated"] | result.transition["truncated"]
            infos = result.transition.get("info", {})
            result.worlds = {
                "reward": mean - np.nan_to_num(_mean(before[0], before[1] & scored)),
                "sums": {"totals": own.returns.sum(1)}
                | {("group", name): x for name, x in zip(self.groups, means, strict=True)}
                | {("seat", k): x for k, x in enumerate(self._seat_returns())},
                "valid": step.transition["valid"],
                "info": {key: self._outcome(key, x, ends, step) for key, x in infos.items()},
            }
        if step.ended is not None:
            result.ended, result.returns, result.lengths = (
                step.ended,
                mean[step.ended],
                step.lengths,
            )
            ended = {name: x[step.ended] for name, x in zip(self.groups, means, strict=True)}
            result.group_returns = {name: x[~np.isnan(x)] for name, x in ended.items()}
            own.returns[step.ended], own.has_acted[step.ended] = 0, False

    def _seat_returns(self) -> Any:
        """[seat, world]."""
        own = self._episodes
        if len(self.groups) == 1:
            return np.where(own.has_acted, own.returns, np.nan).T
        return [_mean(own.returns[:, x], own.has_acted[:, x]) for x in self._columns.values()]

    def _outcome(self, key: str, rows: np.ndarray, ends: np.ndarray, step: Step) -> np.ndarray:
        """The least that any agent has ended with. So a world succeeds if all that say so do."""
        rows = np.where(ends, rows.T, np.nan).T[self._order.argsort()]
        least = np.fmin(np.fmin.reduce(self._by_world(rows), 1), self._outcomes.get(key, np.nan))
        self._outcomes[key] = least.copy()
        self._outcomes[key][[] if step.ended is None else step.ended] = np.nan
        return least

    def random_action(self) -> Tree:
        masks = by_group(self.groups, self.action_mask)
        parts = self._parts.items()
        actions = {k: x.actions.sample(self._rng, x.count, masks.get(k)) for k, x in parts}
        return joined(self.groups, actions)

    def call(self, name: str, *arguments: Any) -> list[Any]:
        return self._worlds.call(name, *arguments)

    def configure(self, method: str, *arguments: Any) -> None:
        self._worlds.configure(method, *arguments)
        self._seen = None

    def set_parameters(self, /, **values: Any) -> None:
        self._worlds.set_parameters(**values)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        before, self._is_scoring = self._is_scoring, True
        try:
            yield
        finally:
            self._is_scoring = before

    def state_dict(self) -> dict[str, Any]:
        state = {"worlds": self._worlds.state_dict(), "rng": self._rng.bit_generator.state}
        state["agents"] = {name: list(group.agents) for name, group in self.groups.items()}
        state |= {"waiting": self._waiting.state_dict()} if self._waiting.is_needed else {}
        running = self._seen and {
            "episodes": {
                name: getattr(self._episodes, name).copy() for name in _Episodes.__slots__
            },
            "steps_taken": self.steps_taken,
            "info_shapes": dict(self._info_shapes),
        }
        return state | {"begun": self._episodes_begun, "masked": self._masked, "running": running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        agents = {name: list(group.agents) for name, group in self.groups.items()}
        if [*state["agents"].items()] != [*agents.items()]:
            raise ValueError(f"its groups were {state['agents']}, and are now {agents}")
        self._worlds.load_state_dict(state["worlds"])
        self._rng.bit_generator.state = state["rng"]
        self._seen, self._masked, self._episodes_begun = None, state["masked"], state["begun"]
        running = state["running"]
        self._waiting = WaitingRows(group_rows(self.groups, self.num_envs), self.num_envs)
        if "waiting" in state:
            self._waiting.load_state_dict(state["waiting"])
        if running and running["steps_taken"] == self.steps_taken:  # or it has begun new episodes
            self._episodes = _Episodes(**map_leaves(np.copy, running["episodes"]))
            self._info_shapes = dict(running["info_shapes"])
            self._seen = self._view(self._worlds.obs, "obs", self._episodes.present)

    def close(self) -> None:
        self._closed = True
        self._worlds.close()


class _Rows:
    """One group's rows: it reads them out of what the worlds show, and checks them."""

    def __init__(self, group: Group, worlds: int, mask_key: str | None) -> None:
        self._group, self.count = group, worlds * len(group.agents)
        self._obs, self.actions = group.observations, group.actions
        self.has_choices = bool(self.actions.choice_sizes.size)
        self._index = np.tile(np.arange(len(group.agents)), worlds)
        rows: Any = SimpleNamespace(
            observations=self._obs, actions=self.actions, num_envs=self.count
        )
        place: Any = SimpleNamespace(of=self._agent_of)
        self.checks = Checks(rows, mask_key, place)

    def _agent_of(self, row: int) -> str:
        world, agent = divmod(row, len(self._group.agents))
        return f"{self._group.agents[agent]} in environment {world}"

    def view(
        self, shown: Tree, name: str, mask: np.ndarray | None, field: str, live: np.ndarray
    ) -> tuple[Tree, np.ndarray | None]:
        added = {INDEX: self._index}
        if "state" in shown:
            added[STATE] = map_leaves(
                lambda x: x.repeat(len(self._group.agents), 0), shown["state"]
            )
        tree = self._group.extended(map_leaves(self._flat, shown["obs"][name]), added)
        pairs = zip(self._obs.from_tree(tree), self._obs.leaves, strict=True)
        leaves = [array.astype(leaf.dtype, copy=False) for array, leaf in pairs]
        view = View(leaves, None if mask is None else self._flat(mask) > 0)
        view = self.checks.view(view, field, ~live)
        if field == "obs" and live.any() and not live.all():
            # A new normaliser centres on all rows, so the absent ones repeat those that are not.
            rows = np.arange(self.count)
            rows[~live] = np.resize(rows[live], self.count - np.count_nonzero(live))
            view = View([x[rows] for x in view.obs], None if view.mask is None else view.mask[rows])
        return self._obs.to_tree(view.obs), view.mask

    def _flat(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.reshape(self.count, *leaf.shape[2:])


def _mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Over each world's agents that count; NaN if there are none."""
    count = counts.sum(1)
    return (values * counts).sum(1) / np.where(count, count, np.nan)
