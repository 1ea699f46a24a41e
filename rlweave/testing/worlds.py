"""Worlds of several agents whose every number is known. They follow PettingZoo's parallel API."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

_USUAL = {"agent_0": (1.0, 1.0, 1.0), "agent_1": (2.0, 2.0)}


class ScriptedWorld:
    """Plays the same episode again and again. Each agent observes [its number, steps taken].

    Args:
        rewards: By agent, the reward of each step of the world, and `None` before it joins.
            It leaves after its last reward.
        truncated: The agents that leave by truncation. The others are terminated.
        action_spaces: By agent; by default `Discrete(2)`.

    Attributes:
        actions: The dict of actions that each step was given.
    """

    metadata: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        rewards: Mapping[str, Sequence[float | None]] | None = None,
        *,
        truncated: Collection[str] = (),
        action_spaces: Mapping[str, gym.Space] | None = None,
    ) -> None:
        self._rewards, self._truncated = dict(rewards or _USUAL), truncated
        self.possible_agents = list(self._rewards)
        self.agents: list[str] = []
        self.actions: list[dict[str, Any]] = []
        self._observation_space, self._steps = gym.spaces.Box(0, np.inf, (2,)), 0
        usual = {agent: gym.spaces.Discrete(2) for agent in self.possible_agents}
        self._action_spaces = {**usual, **(action_spaces or {})}

    def observation_space(self, agent: str) -> gym.Space:
        return self._observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self._action_spaces[agent]

    def observation(self, agent: str, step: int) -> np.ndarray:
        return np.array([self.possible_agents.index(agent), step], np.float32)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._steps, self.agents = 0, []
        return self._go_on()

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        if actions.keys() != {*self.agents}:
            raise ValueError(f"the agents are {self.agents}, but {[*actions]} have acted")
        self.actions.append(dict(actions))
        rewards = {agent: self._rewards[agent][self._steps] for agent in self.agents}
        self._steps += 1
        obs, infos = self._go_on()
        has_left = {agent: agent not in self.agents for agent in obs}
        terminations = {x: has_left[x] and x not in self._truncated for x in obs}
        truncations = {x: has_left[x] and x in self._truncated for x in obs}
        return obs, dict.fromkeys(obs, 0.0) | rewards, terminations, truncations, infos

    def _go_on(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Observations and infos, of the agents that have just acted and those that will."""
        acted, step = self.agents, self._steps
        self.agents = [x for x, own in self._rewards.items() if [*own[step:], None][0] is not None]
        obs = {agent: self.observation(agent, step) for agent in (*acted, *self.agents)}
        return obs, {agent: {"step": step} for agent in obs}

    def close(self) -> None:
        """It holds nothing."""


class ProbeWorld(ScriptedWorld):
    """Two agents, which need one ability. Each observes its number and the step, one-hot.

    A probe is about values, and defines `values`, or about actions, and defines `best_actions`.
    """

    ability: ClassVar[str]  # completes "the pipeline can …"
    script: ClassVar[Mapping[str, Sequence[float | None]]]
    best_actions: ClassVar[Mapping[str, int]] = {}  # in the first step

    def __init__(self, action_space: gym.Space | None = None) -> None:
        super().__init__(
            self.script,
            action_spaces=None
            if action_space is None
            else dict.fromkeys(self.script, action_space),
        )
        self._observation_space = gym.spaces.Box(0, 1, (6,))
        self._rng = np.random.default_rng(0)

    def observation(self, agent: str, step: int) -> np.ndarray:
        obs = np.zeros(6, np.float32)
        obs[[self.possible_agents.index(agent), 2 + step]] = 1
        return obs

    def values(self, gamma: float) -> dict[tuple[str, int], float]:
        """By agent and step, the true value of that observation, whatever the actions."""
        return {
            (agent, step): sum(gamma**k * (x or 0) for k, x in enumerate(rewards[step:]))
            for agent, rewards in self.script.items()
            for step, reward in enumerate(rewards)
            if reward is not None and not self.best_actions
        }

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.actions.clear()  # or a long run would fill the memory
        return super().reset(seed, options)


class Leaving(ProbeWorld):
    """One agent is terminated after a step, and the other goes on for two more."""

    ability = "end one agent's episode while the world goes on"
    script: ClassVar = {"agent_0": (1.0,), "agent_1": (0.0, 0.0, -1.0)}

    def observation(self, agent: str, step: int) -> np.ndarray:
        # Its last observation is its first again, so bootstrapping from it runs away.
        return super().observation(agent, step * (agent != "agent_0"))


class Joining(ProbeWorld):
    """One agent joins after a step, and outlasts the other."""

    ability = "begin an agent's episode in the middle of the world's"
    script: ClassVar = {"agent_0": (0.0, -1.0), "agent_1": (None, 0.0, 1.0)}


class Truncation(ProbeWorld):
    """In three episodes of four, one agent is truncated before its reward. The other goes on.

    Its first value is still γ. Taking truncation for the end gives a quarter of that.
    """

    ability = "bootstrap through one agent's time limit"
    script: ClassVar = {"agent_0": (0.0, 1.0), "agent_1": (0.0, -1.0)}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        start = super().reset(seed, options)
        self._truncated = ["agent_0"] * (self._rng.random() < 0.75)
        self._rewards["agent_0"] = self.script["agent_0"][: 1 if self._truncated else 2]
        return start


class Credit(ProbeWorld):
    """One step. An agent's best action earns it 1, and costs the other agent 3.

    So an agent that is given the other's reward, or the team's, learns the opposite action.
    """

    ability = "credit each agent with its own reward"
    script: ClassVar = {"agent_0": (0.0,), "agent_1": (0.0,)}
    best_actions: ClassVar = {"agent_0": 0, "agent_1": 1}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        obs, _, *rest = super().step(actions)
        first, second = (float(actions[x] == best) for x, best in self.best_actions.items())
        return obs, {"agent_0": first - 3 * second, "agent_1": second - 3 * first}, *rest


WORLD_PROBES: tuple[type[ProbeWorld], ...] = (Leaving, Joining, Truncation, Credit)
