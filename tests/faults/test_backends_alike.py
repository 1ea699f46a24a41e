"""Row 57: one table of good and bad values, for every way in which steps come in."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import ParallelEnv

from rlweave import OnlineRLContext, RlweaveError
from rlweave.data import Demonstrations, load_dataset, save_demonstrations
from rlweave.envs import Codec, make_env
from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import flatten, map_leaves
from rlweave.middleware import collector, evaluator
from rlweave.policies import PPOPolicy
from tests.tensor import packages
from tests.tensor.test_conventions import collect, manager, policy_for

LINE, TWO = Box(-9, 9, (1,)), Discrete(2)
USUAL = {"space": LINE, "obs": np.ones(1, "f"), "reward": 1.0, "ended": True, "info": {}}
FLAGS = Dict(agent=LINE, extra=Dict(grasped=Box(0, 1, (), bool)))

# What differs from the usual step, and the leaves, reward and flag that must come out.
GOOD = {
    "float64": ({"obs": np.full(1, 2.0), "reward": np.float64(3)}, [[2]], 3, True),
    "whole numbers": ({"obs": np.ones(1, int), "reward": 2, "ended": 1}, [[1]], 2, True),
    "a flag as a float": ({"ended": 1.0}, [[1]], 1, True),
    "columns": ({"reward": np.array([2.0]), "ended": np.array([True])}, [[1]], 2, True),
    "a wider dtype": ({"space": Box(0, 9, (1,), np.uint8), "obs": np.full(1, 7)}, [[7]], 1, True),
    "a choice as a float": ({"space": Discrete(3), "obs": 2.0}, [2], 1, True),
    "a bool Box": (
        {"space": FLAGS, "obs": {"agent": np.ones(1, "f"), "extra": {"grasped": np.True_}}},
        *([[1], True], 1, True),
    ),
    "a picture of bools": (
        {"space": Box(0, 1, (1, 8, 8), bool), "obs": np.ones((1, 8, 8), bool)},
        *([np.ones((1, 8, 8)).tolist()], 1, True),
    ),
    "an empty Dict": (
        {"space": Dict(agent=LINE, extra=Dict()), "obs": {"agent": np.ones(1, "f"), "extra": {}}},
        *([[1]], 1, True),
    ),
    "an empty Tuple": (
        {"space": Tuple([Tuple([]), LINE]), "obs": ((), np.ones(1))},
        [[1]],
        1,
        True,
    ),
}
BAD = {
    "a NaN": ({"obs": np.full(1, np.nan)}, "obs"),
    "too large for float32": ({"reward": np.float64(1e39)}, "reward"),
    "two rewards": ({"reward": np.ones(2)}, "reward"),
    "half a flag": ({"ended": 0.5}, "terminat"),
    "a NaN for a flag": ({"ended": np.nan}, "terminat"),
    "another shape": ({"obs": np.ones(2, "f")}, "obs"),
    "a fraction of a choice": ({"space": Discrete(3), "obs": 1.5}, "obs"),
    "too large for a byte": ({"space": Box(0, 9, (1,), np.uint8), "obs": np.full(1, 300)}, "obs"),
    "a mask for logits": ({"info": {"action_mask": np.array([0, -np.inf])}}, "mask"),
    "no legal action": ({"info": {"action_mask": np.zeros(2, bool)}}, "mask"),
}


class Single(gym.Env):
    action_space = TWO

    def __init__(self, space, obs, reward, ended, info):
        self.observation_space, self.results = space, (obs, reward, ended, False, info)

    def reset(self, seed=None, options=None):
        return self.results[0], self.results[4]

    def step(self, action):
        return self.results


def batched(value, convert):
    if isinstance(value, dict):
        return {key: batched(inner, convert) for key, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(batched(inner, convert) for inner in value)
    return convert(np.array(value)[None])


class Vector(gym.vector.VectorEnv):
    num_envs, single_action_space, convert = 1, TWO, np.asarray
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, **step):
        self.single_observation_space, self.results = step["space"], Single(**step).results

    def reset(self, seed=None, options=None):
        return batched(self.results[::4], type(self).convert)

    def step(self, action):
        *results, info = batched(self.results, type(self).convert)
        return *results, info | {"final_obs": self.last(results[0]), "final_info": info}

    def last(self, obs):
        return [self.results[0]]


class Simulator(Vector):
    convert = torch.as_tensor

    def last(self, obs):
        return obs


class World(ParallelEnv):
    metadata, possible_agents = {}, ("a",)

    def __init__(self, **step):
        self.space, self.results = step["space"], [{"a": x} for x in Single(**step).results]

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return TWO

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return self.results[0], self.results[4]

    def step(self, actions):
        self.agents = []
        return self.results


ENVS = {
    "arrays": lambda step: make_env(partial(Single, **step)),
    "vector": lambda step: make_env(Vector(**step)),
    "tensors": lambda step: make_env(Simulator(**step), vector="tensor"),
    "worlds": lambda step: make_env(partial(World, **step)),
}


def first_step(source, step, folder):
    """It has also been through a policy that normalises."""
    policy = PPOPolicy(step["space"], TWO, hidden_sizes=(4,))
    if source != "dataset":
        collector(policy, ENVS[source](step), steps=1)(ctx := OnlineRLContext())
        return map_leaves(lambda x: x[0, 0], as_arrays(ctx.trajectories))
    codec = Codec(step["space"])
    obs = codec.to_tree([np.array(x)[None] for x in codec.pick(step["obs"])])
    rows = {"reward": step["reward"], "terminated": step["ended"], "truncated": False, "action": 0}
    rows |= step["info"] | {f"next_{name}": x for name, x in step["info"].items()}
    episode = {"obs": obs, "next_obs": obs, **batched(rows, np.asarray)}
    save_demonstrations(Demonstrations(step["space"], TWO, [episode]), folder)
    policy.fit_normalizer((batch := load_dataset(folder)[[0]]).obs)
    return map_leaves(lambda x: x[0], as_arrays(batch))


@pytest.mark.parametrize("source", [*ENVS, "dataset"])
@pytest.mark.parametrize("name", GOOD)
def test_row_57_a_good_value_reads_alike(name, source, tmp_path):
    changes, leaves, reward, ended = GOOD[name]
    step = first_step(source, USUAL | changes, tmp_path)
    for field in ("obs", "next_obs"):
        assert [x.tolist() for x in flatten(step[field]).values()] == leaves
    assert (step["reward"].tolist(), step["terminated"].tolist()) == (reward, ended)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("source", [*ENVS, "dataset"])
@pytest.mark.parametrize("name", BAD)
def test_row_57_a_bad_value_is_refused_by_name(name, source, tmp_path):
    changes, field = BAD[name]
    with pytest.raises(RlweaveError, match=field):
        first_step(source, USUAL | changes, tmp_path)


@pytest.mark.parametrize("source", ENVS)
def test_row_57_a_success_is_a_flag(source):
    for given, rate in ((True, 1), (0.0, 0), (0.3, None)):
        env, ctx = ENVS[source](USUAL | {"info": {"success": given}}), OnlineRLContext()
        evaluate = evaluator(policy_for(env), env, episodes=1)
        if rate is None:
            with pytest.raises(RlweaveError, match="success"):
                evaluate(ctx)
        else:
            evaluate(ctx)
            assert ctx.eval_output.successes.tolist() == [rate]


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (packages.isaac_lab, "Episode_Reward/alive"),
        (packages.Mjlab, "Episode_Reward/alive"),
        (partial(packages.Mjlab, auto_reset=False), "Episode_Reward/alive"),
        (packages.RslRlWrapper, "Episode_Reward/alive"),
        (packages.VecEnv, "rew_alive"),
    ],
)
def test_row_57_a_figure_of_episodes_counts_once_for_each(factory, name):
    """Try: three environments whose episodes last 7 steps, and one whose last 10."""
    env = manager(factory, 4, env_kwargs={"lengths": (7, 7, 7, 10)})
    with env.scoring():
        summary = collect(env, 20).metrics.summary()
    assert (summary[f"log/{name}"].n, summary[f"log/{name}"].mean) == (8, (6 * 7 + 2 * 10) / 8)
    if factory is not packages.VecEnv:  # any other figure counts once each time that it is written
        assert (summary["log/Curriculum/resets"].n, summary["log/Curriculum/resets"].mean) == (4, 2)


def test_row_57_a_figure_of_steps_counts_at_each_and_a_running_sum_is_no_figure():
    assert collect(manager(packages.FixedStarts)).metrics.summary()["log/reward/count"][:2] == (
        6,
        2,
    )
    assert not any("log/" in x for x in collect(manager(packages.ManiSkill)).metrics.summary())
