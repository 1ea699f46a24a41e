"""One PettingZoo environment as a Gymnasium one, so that any backend can step and restore it."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rlweave.envs.agents.groups import Group, Members, grouped
from rlweave.envs.gym.backend import unsteady_mask
from rlweave.envs.spaces import Codec, Leaf
from rlweave.envs.values import as_flag, as_number
from rlweave.framework.errors import ConfigError

# The columns of `status`, which has a row for each agent. The first three are of its last step.
REWARD, TERMINATED, TRUNCATED, PRESENT, MASKED = range(5)
_MOST_REWARD = float(np.finfo(np.float32).max)


class WorldSpace(spaces.Dict):
    """What a `World` shows: `obs` and `masks` by group, `status`, and perhaps `state`."""

    groups: dict[str, Group]
    takes_turns = False


class World(gym.Env):
    """Its episode lasts until no agent is left. `info` has each agent's own, by its row."""

    def __init__(
        self,
        env: Any,
        *,
        groups: Members | None = None,
        agent_index: bool = False,
        world_state: bool = False,
        pool_agents_above: int | None = None,
        mask_key: str | None = None,
    ) -> None:
        self.game, self.metadata = env, getattr(env, "metadata", {})
        ids = {str(agent): agent for agent in getattr(env, "possible_agents", ())}
        if not ids:
            raise ConfigError("it has no possible_agents; list there every agent that may appear")
        kinds = {name: (env.observation_space(x), env.action_space(x)) for name, x in ids.items()}
        # As an attribute, so that an episode's seed reaches what the environment samples from them.
        self._own_spaces = spaces.Tuple(space for pair in kinds.values() for space in pair)
        members = grouped(kinds, groups or {})
        self._parts = {
            name: _Part([ids[x] for x in agents], *deepcopy(kinds[agents[0]]), mask_key)
            for name, agents in members.items()
        }
        order = [agent for part in self._parts.values() for agent in part.agents]
        self._rows = {agent: row for row, agent in enumerate(order)}
        self._present: list[Any] = []
        self._gives_mask: dict[Any, bool] = {}
        self._state = _own_state(env) if world_state else None
        self._has_state, self._is_pooled = world_state, len(ids) > (pool_agents_above or math.inf)
        self.action_space = spaces.Dict(
            [(name, batch_space(x.actions.space, len(x.agents))) for name, x in self._parts.items()]
        )
        self.observation_space = space = self._space()
        added = agent_index, space.spaces.get("state"), mask_key
        space.groups = {
            name: Group(members[name], x.obs.space, x.actions.space, *added)
            for name, x in self._parts.items()
        }

    def _space(self) -> WorldSpace:
        parts, count = self._parts.items(), len(self._rows)
        obs = spaces.Dict([(name, batch_space(x.obs.space, len(x.agents))) for name, x in parts])
        space = WorldSpace({"obs": obs, "status": spaces.Box(-np.inf, np.inf, (count, 5))})
        if masks := {k: spaces.MultiBinary(x.all_legal.shape) for k, x in parts if x.mask_key}:
            space["masks"] = spaces.Dict([*masks.items()])
        if self._state:
            space["state"] = self._state.space
        elif self._has_state and self._is_pooled:
            space["state"] = spaces.Dict([(name, x.pooled_space) for name, x in parts])
        elif self._has_state:
            space["state"] = spaces.Dict({"obs": obs, "present": spaces.MultiBinary(count)})
        return space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start = self.game.reset(seed=seed)
        if not (isinstance(start, tuple) and len(start) == 2):
            raise ConfigError("reset must return two dicts by agent: observations and infos")
        self._present, self._gives_mask = list(self.game.agents), {}
        if not self._present:
            raise ConfigError("it has no agents after reset; list those that begin in `agents`")
        return self._shown(*start, np.zeros((len(self._rows), 5), np.float32), {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        chosen, acting = self._chosen(action), self._present
        obs, *results, infos = self.game.step({agent: chosen[agent] for agent in acting})
        if len(results) != 3:
            raise ConfigError("step must return observations, rewards, both end flags, and infos")
        _require_by_agent(terminations=results[1], truncations=results[2])
        status, total, listed = np.zeros((len(self._rows), 5), np.float32), 0.0, self._listed()
        ends = {
            x: ending_of(x, results[1].get(x, False), results[2].get(x, False))
            for x in (*acting, *listed)
        }
        for agent in acting:
            if agent not in listed and not any(ends[agent]):
                raise ConfigError(
                    f"{agent} left `agents` though it was neither terminated nor truncated; set "
                    "one of the two in the step in which it leaves"
                )
            total += (reward := reward_of(agent, results[0]))
            status[self._rows[agent], :PRESENT] = reward, *ends[agent]
        if isinstance(results[0], Mapping) and len(results[0]) > len(acting):
            for agent in (results[0].keys() - {*acting}) & self._rows.keys():  # it has left
                status[self._rows[agent], REWARD] = reward_of(agent, results[0])
        self._present = [agent for agent in listed if not any(ends[agent])]
        leaving = {agent: ends[agent][0] for agent in acting if any(ends[agent])}
        shown, info = self._shown(obs, infos, status, leaving)
        return shown, total, not self._present, False, info

    def _chosen(self, action: Any) -> dict[Any, Any]:
        chosen: dict[Any, Any] = {}
        for name, part in self._parts.items():
            values = part.actions.to_values(part.actions.pick(action[name]))
            chosen.update(zip(part.agents, values, strict=True))
        return chosen

    def _listed(self) -> dict[Any, None]:
        return dict.fromkeys(self.game.agents)

    def _shown(
        self, obs: Any, infos: Any, status: np.ndarray, leaving: dict[Any, bool]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """`leaving` says, of each agent that has just ended, whether it was terminated."""
        _require_by_agent(observations=obs, infos=infos)
        for agent in self._present:
            if agent not in self._rows:
                raise ConfigError(f"{agent} is not one of possible_agents; list it there")
            status[self._rows[agent], PRESENT] = 1
        # A terminated agent needs no last observation, and a truncated one's is bootstrapped from.
        needed = [*self._present, *(agent for agent in leaving if not leaving[agent])]
        for agent in needed:
            if agent not in obs:
                raise ConfigError(f"{agent} has no observation; give one until it is terminated")
        seen = {agent: obs[agent] for agent in (*self._present, *leaving) if agent in obs}
        own_infos = {agent: infos.get(agent) or {} for agent in (*self._present, *leaving)}
        shown: dict[str, Any] = {"obs": {}, "masks": {}, "status": status}
        for name, part in self._parts.items():
            shown["obs"][name] = part.stacked(seen)
            if part.mask_key:
                shown["masks"][name] = self._masks(part, own_infos, status, leaving)
        if self._state:
            state = self._state.read(self.game.state()) if needed else _blank(self._state)
            shown["state"] = self._state.nest(state)
        elif self._has_state:
            # A truncated agent counts, since its value is that of a world in which it goes on.
            present = np.zeros(len(self._rows), np.int8)
            present[[self._rows[agent] for agent in needed]] = 1
            shown["state"] = {"obs": shown["obs"], "present": present}
            if self._is_pooled:
                shown["state"] = {
                    name: x.pooled(shown["obs"][name], present[[self._rows[k] for k in x.agents]])
                    for name, x in self._parts.items()
                }
        return shown, {str(self._rows[agent]): info for agent, info in own_infos.items()}

    def _masks(self, part: "_Part", infos: Any, status: np.ndarray, leaving: Any) -> np.ndarray:
        masks = part.all_legal
        for k, agent in enumerate(part.agents):
            if agent not in infos:
                continue
            gives = part.mask_key in infos[agent]
            if agent not in leaving and self._gives_mask.setdefault(agent, gives) != gives:
                raise unsteady_mask(part.mask_key)
            if gives:
                masks = masks.copy() if masks is part.all_legal else masks
                masks[k] = part.actions.flat_mask(infos[agent][part.mask_key])
                status[self._rows[agent], MASKED] = 1
        return masks

    def inner_layers(self) -> Iterator[Any]:
        """The environment and then its wrappers, which would pass on a read but not a write."""
        stack = [self.game]
        while inner := vars(stack[-1]).get("env") or vars(stack[-1]).get("aec_env"):
            stack.append(inner)
        return reversed(stack)

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self.inner_layers())

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr([x for x in self.inner_layers() if hasattr(x, name)][-1], name)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class SavingWorld(World):
    """For an environment with `state_dict` and `load_state_dict`, which needs no replay."""

    def state_dict(self) -> dict[str, Any]:
        present = [self._rows[agent] for agent in self._present]
        return {"env": self.game.state_dict(), "present": present}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.game.load_state_dict(state["env"])
        agents = list(self._rows)
        self._present = [agents[row] for row in state["present"]]


class _Part:
    """One group of a world."""

    def __init__(self, agents: list[Any], obs: Any, actions: Any, mask_key: str | None) -> None:
        self.agents = agents
        try:
            self.obs, self.actions = Codec(obs), Codec(actions, is_action=True)
        except ConfigError as error:
            raise ConfigError(f"for {agents[0]}, {error}") from None
        self.all_legal = np.ones((len(agents), self.actions.choice_sizes.sum()), np.int8)
        is_observed = any(leaf.keys[:1] == (mask_key,) for leaf in self.obs.leaves)
        self.mask_key = mask_key if self.all_legal.size and not is_observed else None  # in `info`
        self._blanks = [np.stack([leaf] * len(agents)) for leaf in _blank(self.obs)]

    @property
    def pooled_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (2 * sum(leaf.size for leaf in self.obs.leaves) + 1,))

    def pooled(self, stacked: Any, present: np.ndarray) -> np.ndarray:
        """The mean and the deviation of what the present agents see, and the share of those."""
        table = np.concatenate([x.reshape(len(present), -1) for x in self.obs.pick(stacked)], 1)
        rows = table[present > 0] if present.any() else table
        return np.concatenate([rows.mean(0), rows.std(0), [present.mean()]], dtype=np.float32)

    def stacked(self, seen: Mapping[Any, Any]) -> Any:
        columns = [blank.copy() for blank in self._blanks]
        for k, agent in enumerate(self.agents):
            if agent in seen:
                try:
                    leaves = self.obs.read(seen[agent])
                except ConfigError as error:
                    raise ConfigError(f"for {agent}, {error}") from None
                for column, leaf in zip(columns, leaves, strict=True):
                    column[k] = leaf
        return self.obs.nest(columns)


def _blank(codec: Codec) -> list[np.ndarray]:
    """The leaves of a value inside the space."""

    def least(leaf: Leaf) -> np.ndarray:
        flat = np.clip(0, *leaf.bounds()) if leaf.is_box else leaf.choices()[0]
        return flat.reshape(leaf.shape).astype(leaf.dtype)

    return [least(leaf) for leaf in codec.leaves]


def _own_state(env: Any) -> Codec | None:
    """Of `env.state()`, if it has one."""
    env.reset(seed=0)
    try:
        state = env.state() if hasattr(env, "state") else None
    except NotImplementedError:
        return None
    space: Any = getattr(env, "state_space", None)
    if space is None and state is not None:
        if np.asarray(state).dtype.kind not in "biuf":
            raise ConfigError("state() gives no array of numbers; describe it in state_space")
        space = spaces.Box(-np.inf, np.inf, np.shape(state))
    return None if state is None else Codec(deepcopy(space))


def _require_by_agent(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, Mapping):
            raise ConfigError(f"its {name} are {value!r:.60}; give a dict with one for each agent")


def reward_of(agent: Any, rewards: Any) -> float:
    """One number in place of a dict is the whole team's reward."""
    if isinstance(rewards, Mapping):
        if agent not in rewards:
            raise ConfigError(f"{agent} has no reward; give one to each agent that has acted")
        rewards = rewards[agent]
    reward = rewards if type(rewards) is float else as_number(f"the reward of {agent}", rewards)
    if not math.fabs(reward) <= _MOST_REWARD:
        raise ConfigError(f"the reward of {agent} is {reward}; it must be finite in float32")
    return reward


def ending_of(agent: Any, terminated: Any, truncated: Any) -> tuple[bool, bool]:
    if terminated is False and truncated is False:
        return False, False
    return as_flag(f"terminated of {agent}", terminated), as_flag(
        f"truncated of {agent}", truncated
    )
