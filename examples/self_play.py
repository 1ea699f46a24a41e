"""Self-play: PPO learns the card game Goofspiel against frozen snapshots of its past self."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rlweave import OnlineRLContext, Task, every, middleware
from rlweave.envs import make_env
from rlweave.framework import Record
from rlweave.middleware import (
    checkpointer,
    collector,
    epochs,
    evaluator,
    for_group,
    gae_estimator,
    logger,
    trainer,
)
from rlweave.policies import Frozen, PPOPolicy, Team

CARDS = 5


class Goofspiel(ParallelEnv):
    """Prizes from 1 to 5 come up in turn. Both bid one of their own cards, and the higher wins."""

    possible_agents = ("north", "south")

    def __init__(self):
        hand, prize = spaces.MultiBinary(CARDS), spaces.Discrete(CARDS)
        self.sees = spaces.Dict(action_mask=hand, rivals_hand=hand, prize=prize)
        self.bids = spaces.Discrete(CARDS)

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.bids

    def reset(self, seed=None, options=None):
        self.agents, self.hands = list(self.possible_agents), np.ones((2, CARDS), np.int8)
        self.prizes = np.random.default_rng(seed).permutation(CARDS).tolist()
        return self.observations(), {}

    def step(self, actions):
        north, south = actions["north"], actions["south"]
        self.hands[0, north] = self.hands[1, south] = 0
        won = (self.prizes.pop() + 1) * np.sign(north - south)
        ended = dict.fromkeys(self.agents, not self.prizes)
        self.agents = self.agents if self.prizes else []
        return self.observations(), {"north": won, "south": -won}, ended, {}, {}

    def observations(self):
        prize = self.prizes[-1] if self.prizes else 0
        return {
            agent: {"action_mask": self.hands[k], "rivals_hand": self.hands[1 - k], "prize": prize}
            for k, agent in enumerate(self.possible_agents)
        }


def random_card(obs, action_mask, rng):
    return rng.choice(np.flatnonzero(action_mask))


def league(learner, rival, size=20):
    """Add the learner to a pool of its past selves, and make one of those the rival."""
    pool, rng = Record(weights=[]), np.random.default_rng(0)

    @middleware(uses={"pool": pool, "draws": rng})
    def league(ctx):
        pool.weights = [*pool.weights, learner.snapshot()["weights"]][-size:]
        rival.load_weights(pool.weights[rng.integers(len(pool.weights))])

    return league


groups = {"learner": "north", "rival": "south"}
env = make_env(Goofspiel, 16, groups=groups)
eval_env = make_env(Goofspiel, 20, groups=groups, seed=1)
sides = env.groups["learner"]
learner = PPOPolicy(sides.observation_space, sides.action_space, learning_rate=3e-3, gamma=1.0)
team = Team(env, {"learner": learner, "rival": Frozen(learner)})
yardstick = Team(env, {"learner": learner, "rival": random_card})

with Task(OnlineRLContext()).use(
    collector(team, env, steps=4 * CARDS),  # whole games, so the rival never changes inside one
    for_group(
        team,
        "learner",
        gae_estimator(learner),
        epochs(trainer(learner), times=4, batch_size=160),
    ),
    every(league(learner, team["rival"]), iterations=2),
    # The game is zero-sum, so the score is the learner's return, and not the mean of the two.
    every(evaluator(yardstick, eval_env, episodes=200, group="learner"), env_steps=4_000),
    logger("runs/self-play"),
    checkpointer("runs/self-play"),
) as task:
    ctx = task.resume("runs/self-play", missing_ok=True).run(max_env_steps=16_000)
print(f"it beats random bids by {ctx.best_eval_value:.1f} points a game")
