"""Turn-based games whose every number is known, written as PettingZoo asks."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Script(AECEnv):
    """Each move is (player, rewards, players who are terminated, players who are truncated).

    A player sees the number of the move. Its `info` allows all actions but that number's.
    """

    metadata = {"name": "script"}  # noqa: RUF012

    def __init__(self, moves, players="ab"):
        self.moves, self.possible_agents = [(*x, "", "")[:4] for x in moves], list(players)

    def observation_space(self, agent):
        return spaces.Discrete(len(self.moves) + 1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.move = list(self.possible_agents), 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.ran, self.rng = [], np.random.default_rng(seed)
        self._begin_move()

    def _begin_move(self):
        self.infos = {x: {"action_mask": np.arange(3) != self.move % 3} for x in self.agents}
        if self.move < len(self.moves):
            self.agent_selection = self.moves[self.move][0]

    def observe(self, agent):
        return self.move

    def paid(self, rewards):
        return rewards

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert action != self.move % 3
        self.ran.append(action)
        _, rewards, terminated, truncated = self.moves[self.move]
        self._cumulative_rewards[agent] = 0
        self.rewards = dict.fromkeys(self.agents, 0) | self.paid(rewards)
        self.terminations |= dict.fromkeys(terminated, True)
        self.truncations |= dict.fromkeys(truncated, True)
        self.move += 1
        self._accumulate_rewards()
        self._begin_move()
        self._deads_step_first()


# With each, the value of each player's turns at a discount of 0.5, by the number of the move.
PROBES = {
    "the loser's last reward": (
        [("a", {}), ("b", {}), ("a", {"a": 1, "b": -1}, "ab")],
        {0: 0.5, 1: -1, 2: 1},
    ),
    "a double move": (
        [("a", {"a": 0.5}), ("a", {"b": 9}), ("b", {"a": -1}), ("b", {"a": 0.5, "b": 1}, "ab")],
        {0: 0.25, 1: -0.5, 2: 0.5, 3: 1},
    ),
    "a knocked-out player": (
        [("a", {}), ("b", {}), ("c", {"b": -1}, "b"), ("a", {}), ("c", {"a": 1, "c": 0.5}, "ac")],
        {0: 0.5, 1: -1, 2: 0.25, 3: 1, 4: 0.5},
    ),
}


class Endless(Script):
    """Each turn earns 0.5, and the game is cut off where it began. So every value is 1."""

    def __init__(self):
        super().__init__(
            [("a", {"b": 0.5}), ("b", {"a": 0.5}), ("a", {"a": 0.5, "b": 0.5}, "", "ab")]
        )

    def observe(self, agent):
        return 0


class Cards(Script):
    """The higher sum of actions and luck wins. The second player moves twice."""

    def __init__(self, boxes=False):
        super().__init__([("a", {}), ("b", {}), ("b", {}), ("a", {}), ("b", None, "ab")])
        self.stake, self.boxes = 1.0, boxes

    def action_space(self, agent):
        return spaces.Box(0.1, 0.9, (1,)) if self.boxes else spaces.Discrete(3)

    def paid(self, rewards):
        if rewards is not None:
            return rewards
        lead = np.sign(np.dot([1, -1, 0, 1, -1], np.ravel(self.ran)) + self.rng.integers(-1, 2))
        return {"a": self.stake * lead, "b": -self.stake * lead}


env = Cards
