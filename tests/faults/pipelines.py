"""A tiny but real pipeline for each algorithm, which records what it collects and learns from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
from gymnasium import spaces

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import flatten, map_leaves
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    gae_estimator,
    monte_carlo_estimator,
    trainer,
)
from rlweave.policies import (
    CrossQPolicy,
    DQNPolicy,
    PGPolicy,
    PPOPolicy,
    PQNPolicy,
    RainbowPolicy,
    SACPolicy,
    TD3Policy,
    TQCPolicy,
)
from tests.faults.toys import Toy

POLICIES = {
    "pg": (PGPolicy, {}),
    "pg_baseline": (PGPolicy, {"baseline": True}),
    "ppo": (PPOPolicy, {}),
    "ppo_lstm": (PPOPolicy, {"lstm_size": 8}),
    "dqn": (DQNPolicy, {}),
    "td3": (TD3Policy, {}),
    "sac": (SACPolicy, {}),
    "rainbow": (RainbowPolicy, {"atoms": 4}),
    "pqn": (PQNPolicy, {}),
    "tqc": (TQCPolicy, {"quantiles": 5, "dropped_quantiles": 0}),
    "crossq": (CrossQPolicy, {"critic_hidden_sizes": (16,)}),
}
ON_POLICY, OFF_POLICY = ("pg", "ppo"), ("dqn", "td3", "sac", "rainbow", "tqc", "crossq")
ALL = (*ON_POLICY, *OFF_POLICY, "pqn")
GREEDY, SQUASHED = ("dqn", "rainbow", "pqn"), ("td3", "sac", "tqc", "crossq")


def on(*algorithms):
    return pytest.mark.parametrize("algorithm", algorithms)


def usual_actions(algorithm):
    return spaces.Box(-1, 1, (2,)) if algorithm in SQUASHED else spaces.Discrete(2)


def toys(algorithm, *each, actions=None, seed=0, **shared):
    """A manager and its environments: a `Toy` for each dict of keywords, or else two alike."""
    actions = usual_actions(algorithm) if actions is None else actions
    made = [Toy(actions, **shared | own) for own in each or ({}, {})]
    return make_env(iter(made).__next__, len(made), seed=seed), made


def make_policy(algorithm, env, **options):
    cls, fixed = POLICIES[algorithm]
    return cls(env.observation_space, env.action_space, hidden_sizes=(16,), **fixed, **options)


@dataclass
class Run:
    policy: Any
    task: Task = field(default_factory=lambda: Task(OnlineRLContext()))
    buffer: Any = None
    pieces: list = field(default_factory=list)  # each episode, or each rollout's real rows
    batches: list = field(default_factory=list)  # what each update was given
    outputs: list = field(default_factory=list)  # and what it returned

    def go(self, iterations):
        self.task.run(max_iterations=self.task.ctx.iteration + iterations)
        return self

    @property
    def collected(self):
        return joined(self.pieces)

    @property
    def learned(self):
        """The rows that had any weight in a loss."""
        data = joined([{k: v for k, v in b.items() if "sequences" not in k} for b in self.batches])
        return map_leaves(lambda x: x[data["weight"] > 0], data) if "weight" in data else data

    def note_collection(self, ctx):
        if ctx.trajectories is not None:
            data = as_arrays(ctx.trajectories)
            self.pieces.append(map_leaves(lambda x: x[data["valid"]], data))
        self.pieces += [copied(episode) for episode in ctx.episodes or ()]

    def note_update(self, ctx):
        if ctx.train_data is not None:
            self.batches.append(copied(ctx.train_data))
            self.outputs.append(copied(ctx.train_output))


def build(
    algorithm,
    env,
    *,
    steps=8,
    episodes=None,
    batch_size=8,
    updates=2,
    random_steps=0,
    n_step=1,
    after_collecting=(),
    around_training=None,
    **options,
):
    """PG collects `episodes`, as do the others if it is given. `updates` is epochs on-policy."""
    policy = make_policy(algorithm, env, **options)
    run = Run(policy)
    episodes = episodes or (4 if algorithm.startswith("pg") else None)
    amount = {"episodes": episodes} if episodes else {"steps": steps}
    learn = trainer(policy), run.note_update
    if algorithm in OFF_POLICY:
        run.buffer = ReplayBuffer(10_000, n_step=n_step)
        prepare = data_pusher(run.buffer)
        train = repeat(data_fetcher(run.buffer, batch_size), *learn, times=updates)
    else:
        prepare = monte_carlo_estimator(policy) if episodes else gae_estimator(policy)
        length = 4 if policy.state_size else None
        train = epochs(*learn, times=updates, batch_size=batch_size, sequence_length=length)
    run.task.use(
        collector(policy, env, **amount, random_steps=random_steps),
        *after_collecting,
        prepare,
        run.note_collection,
        around_training(train) if around_training else train,
    )
    return run


def copied(batch):
    return map_leaves(np.copy, as_arrays(batch))


def joined(trees):
    return map_leaves(lambda *parts: np.concatenate(parts), *trees)


def assert_same(first, second):
    np.testing.assert_equal(flatten(as_arrays(dict(first))), flatten(as_arrays(dict(second))))


def assert_finite(policy):
    assert all(weight.isfinite().all() for weight in policy.parameters())
