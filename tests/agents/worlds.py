"""A world with all that PettingZoo allows at once. It is `pettingzoo/tests.agents.worlds`."""

import os

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Bazaar(ParallelEnv):
    """Buyers come and go at random, and have masks in `info`. The seller has its own in a Dict.

    It refuses an illegal action, and any from an agent that is absent.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    possible_agents = ("buyer_0", "seller", "buyer_1", "buyer_2")

    def __init__(self, render_mode=None, *, boxes=False, length=7, crash_file=None):
        self.boxes, self.length, self.crash_file, self.price = boxes, length, crash_file, 1.0
        goods, mask = spaces.Box(-9, 9, (2,)), spaces.MultiBinary(4)
        self._seen = (
            goods,
            spaces.Dict(goods=goods, day=spaces.Discrete(99, start=1), action_mask=mask),
        )
        self._does = spaces.Discrete(3, start=1), spaces.Discrete(4)
        if boxes:
            self._does = spaces.Box(-1, 1, (1,)), spaces.Box(0, 2, (2,))

    def observation_space(self, agent):
        return self._seen[agent == "seller"]

    def action_space(self, agent):
        return self._does[agent == "seller"]

    def reset(self, seed=None, options=None):
        self._rng, self._day = np.random.default_rng(seed), 1
        self.agents, self._waiting = ["seller", "buyer_0"], ["buyer_1", "buyer_2"]
        return self._shown(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        if self.crash_file and self._day == 3 and os.path.exists(self.crash_file):
            os.remove(self.crash_file)
            raise RuntimeError("the stall fell over")
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            assert self.boxes or self._masks[agent][action - self.action_space(agent).start]
        self._day += 1
        rewards = {x: self.price * float(np.sum(action)) for x, action in actions.items()}
        terminated = {x: x != "seller" and self._rng.random() < 0.2 for x in actions}
        truncated = dict.fromkeys(actions, self._day > self.length)
        self.agents = [x for x in actions if not (terminated[x] or truncated[x])]
        if self.agents and self._waiting and self._rng.random() < 0.4:
            self.agents.append(self._waiting.pop())
        obs, infos = self._shown([*actions, *self.agents])
        infos["seller"] |= {"is_success": self._day % 2 == 0, "day": self._day}
        return obs, rewards, terminated, truncated, infos

    def _shown(self, agents):
        obs, infos, self._masks = {}, {}, {}
        for agent in dict.fromkeys(agents):
            mask = self._rng.permutation([1, 0, 1, 0][: 3 + (agent == "seller")]).astype(np.int8)
            self._masks[agent], goods = mask, self._rng.uniform(4, 6, 2).astype(np.float32)
            if agent == "seller":
                obs[agent], infos[agent] = (
                    {"goods": goods, "day": self._day, "action_mask": mask},
                    {},
                )
            else:
                obs[agent], infos[agent] = goods, {"action_mask": mask}
        return obs, infos

    def render(self):
        return np.full((16, 16, 3), 20 * self._day, np.uint8)


parallel_env = Bazaar
BAZAAR = "pettingzoo/tests.agents.worlds"
