"""Which agents share a policy, and what that policy sees."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from gymnasium import spaces

from rlweave.envs.spaces import Codec, PrivilegedDict, space_from_data, space_to_data
from rlweave.framework.errors import ConfigError, suggest

OWN, INDEX, STATE = "observation", "agent_index", "world_state"  # keys of an extended observation
Members = Mapping[str, str | Sequence[str]]  # by group, its agents' names or patterns of them


@dataclass(frozen=True)
class Group:
    """Agents with equal spaces, which act by one policy.

    Attributes:
        agents: Their names. The group's rows go through these for each world in turn.
        own_space: What the environment shows each of them.
        has_index: Whether its place in `agents` is added to that.
        state_space: Of the world's state, if that is added too.
        mask_key: Where its action masks are, in an observation or in `info`.
    """

    agents: tuple[str, ...]
    own_space: Any
    action_space: Any
    has_index: bool = False
    state_space: Any = None
    mask_key: str | None = None

    @cached_property
    def observation_space(self) -> Any:
        """What its policy is built from. By default an actor leaves out the world's state."""
        if not self.added_keys:
            return self.own_space
        added = {INDEX: spaces.Discrete(len(self.agents)), STATE: self.state_space}
        parts = [*self.extended(self.own_space, added).items()]
        if self.state_space is None:
            return spaces.Dict(parts)
        space = PrivilegedDict(parts)
        space.critic_keys = tuple(map(str, space.keys()))
        space.actor_keys = tuple(key for key in space.critic_keys if key != STATE)
        return space

    @cached_property
    def observations(self) -> Codec:
        return Codec(self.observation_space)

    @cached_property
    def actions(self) -> Codec:
        return Codec(self.action_space, is_action=True)

    @cached_property
    def added_keys(self) -> tuple[str, ...]:
        return (INDEX,) * self.has_index + (STATE,) * (self.state_space is not None)

    def extended(self, own: Any, added: Mapping[str, Any]) -> Any:
        """An observation, or its space, with those of `added` that this group has."""
        if not self.added_keys:
            return own
        parts = dict(own) if isinstance(self.own_space, spaces.Dict) else {OWN: own}
        for key in (key for key in self.added_keys if key in added):
            if key in parts:
                raise ConfigError(f"{self.agents[0]} observes {key!r} already; leave out {key}")
            parts[key] = added[key]
        return parts

    def own(self, extended: Any) -> Any:
        """The inverse of `extended`."""
        if not self.added_keys:
            return extended
        is_dict = isinstance(self.own_space, spaces.Dict)
        return {key: extended[key] for key in self.own_space} if is_dict else extended[OWN]

    def to_data(self) -> dict[str, Any]:
        kinds = {name: getattr(self, name) for name in ("own_space", "action_space", "state_space")}
        data = {name: space_to_data(x) for name, x in kinds.items() if x is not None}
        plain = {"has_index": self.has_index, "mask_key": self.mask_key}
        return {"agents": list(self.agents), "spaces": data, **plain}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Group":
        kinds: Any = {name: space_from_data(x) for name, x in data["spaces"].items()}
        return cls(
            tuple(data["agents"]), **kinds, **{x: data[x] for x in ("has_index", "mask_key")}
        )


def joint_space(groups: Mapping[str, Group], kind: str) -> Any:
    """The "observation_space" or "action_space" of a lone group, or a Dict of the groups' own."""
    parts = [(name, getattr(group, kind)) for name, group in groups.items()]
    return parts[0][1] if len(parts) == 1 else spaces.Dict(parts)


def by_group(groups: Mapping[str, Group], joint: Any) -> Mapping[str, Any]:
    """A value of a `joint_space`, or its action mask, by group."""
    return dict.fromkeys(groups, joint) if len(groups) == 1 or joint is None else joint


def joined(groups: Mapping[str, Group], parts: dict[str, Any]) -> Any:
    """The inverse of `by_group`."""
    return next(iter(parts.values()), None) if len(groups) == 1 or not parts else parts


def group_rows(groups: Mapping[str, Group], rows: int) -> dict[str, slice]:
    """Each group's part of `rows` rows. They come group by group, and then world by world."""
    if len(groups) == 1:  # of any size, so that its policy can play among more agents or fewer
        return dict.fromkeys(groups, slice(0, rows))
    worlds, start, found = rows // sum(len(x.agents) for x in groups.values()), 0, {}
    for name, group in groups.items():
        found[name] = slice(start, start := start + worlds * len(group.agents))
    return found


def require_group(name: Any, known: Mapping[str, Any]) -> None:
    if name not in known:
        raise ConfigError(f"there is no group {name!r}; {suggest(str(name), known)}")


def grouped(kinds: Mapping[str, Any], given: Members) -> dict[str, tuple[str, ...]]:
    """The `given` groups, and then one for each kind of the other agents. `kinds` is by agent."""
    groups = {name: _matching(name, patterns, kinds) for name, patterns in given.items()}
    for agent in kinds:
        if len(homes := [name for name, agents in groups.items() if agent in agents]) > 1:
            raise ConfigError(f"{agent} is in the groups {' and '.join(homes)}; keep it in one")
    rest = [agent for agent in kinds if not any(agent in agents for agents in groups.values())]
    by_first: dict[str, list[str]] = {}
    for agent in rest:
        first = next((x for x in by_first if kinds[x] == kinds[agent]), agent)
        by_first.setdefault(first, []).append(agent)
    alike = [tuple(agents) for agents in by_first.values()]
    usual = [_usual_name(agents) for agents in alike]
    for name, agents in zip(usual, alike, strict=True):
        if name in given or usual.count(name) > 1:
            name = re.sub(r"[^\w-]+", "_", agents[0])
        if name in groups:
            raise ConfigError(f"{agents[0]} is in no group, and {name!r} is taken; put it in one")
        groups[name] = agents
    return groups


def _matching(name: Any, patterns: Any, kinds: Mapping[str, Any]) -> tuple[str, ...]:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]{1,100}", name):
        raise ConfigError(f"a group's name has only letters, digits, _ and -, unlike {name!r}")
    if isinstance(patterns, str) and patterns not in kinds:
        patterns = [part.strip() for part in patterns.split(",")]
    found: set[str] = set()
    for pattern in map(str, patterns if isinstance(patterns, list | tuple) else [patterns]):
        fitting = [pattern] if pattern in kinds else [x for x in kinds if fnmatchcase(x, pattern)]
        if not fitting:
            raise ConfigError(
                f"the group {name} has no agent {pattern!r}; {suggest(pattern, kinds)}"
            )
        found.update(fitting)
    if not (agents := tuple(agent for agent in kinds if agent in found)):
        raise ConfigError(f"the group {name} is empty; give it some of {', '.join(kinds)}")
    for agent in agents:
        if kinds[agent] != kinds[agents[0]]:
            raise ConfigError(
                f"{agents[0]} and {agent} cannot share the policy of {name}, since their spaces "
                f"are {kinds[agents[0]]} and {kinds[agent]}; give them a group each"
            )
    return agents


def _usual_name(agents: Sequence[str]) -> str:
    """Their stem, such as archer for archer_0 and archer_1, or else "agents"."""
    stems = {re.sub(r"[^\w-]+", "_", agent).rstrip("0123456789").strip("_-") for agent in agents}
    return (stems.pop() if len(stems) == 1 else "") or "agents"
