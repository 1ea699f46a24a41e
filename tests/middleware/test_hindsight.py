from abc import abstractmethod

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from rlweave import OnlineRLContext, Task, chain, repeat
from rlweave.data import NamedMix, PrioritizedReplayBuffer, ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, NonFiniteError, RlweaveWarning, WiringError
from rlweave.framework.batch import as_arrays
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    evaluator,
    goal_relabeler,
    trainer,
)
from rlweave.policies import DQNPolicy, SACPolicy, TD3Policy
from rlweave.testing import FakePolicy, check_middleware, run_middleware
from tests.runs import differences


class Walk(gym.Env):
    """Achieves (its episode's own mark, the steps so far), and wants (mark, `aim`)."""

    def __init__(self, aim=9, falls_at=None):
        goal = Box(0, 1e7, (2,))
        self.observation_space = Dict(achieved_goal=goal, desired_goal=goal)
        self.action_space, self.aim, self.falls_at = Discrete(2), aim, falls_at

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mark, self.steps = self.np_random.integers(1e7), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ended, cut = self.steps in (self.aim, self.falls_at), self.steps == 4
        return self.observe(), (self.steps == self.aim) - 1.0, ended, cut, {"steps": self.steps}

    def observe(self):
        goals = np.float32([[self.mark, self.steps], [self.mark, self.aim]])
        return dict(zip(("achieved_goal", "desired_goal"), goals, strict=True))


class EndingWalk(Walk):
    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())  # one answer for any batch, as in PointMaze


def relabel(make, *, size=64, steps=9, buffer=None, info_keys=(), **options):
    """A sample from three environments, before and after."""
    ctx, buffer = OnlineRLContext(), ReplayBuffer(100) if buffer is None else buffer
    with make_env(make, 3) as env:
        collect = collector(FakePolicy(), env, steps=steps, info_keys=info_keys)
        chain(collect, data_pusher(buffer))(ctx)
    batch, held = buffer.sample(size), as_arrays(buffer[:])
    after = check_middleware(goal_relabeler(buffer, make(), **options), train_data=batch).train_data
    assert not differences(held, as_arrays(buffer[:]))
    return as_arrays(batch), as_arrays(after)


def goal_steps(batch):
    return batch["obs"]["desired_goal"][:, 1]


def test_goals_are_what_the_same_episode_went_on_to_achieve_each_as_likely():
    before, after = relabel(Walk, size=3000, steps=8, share=1)
    goals = after["obs"]["desired_goal"]
    assert (goals == after["next_obs"]["desired_goal"]).all()
    assert (goals[:, 0] == before["obs"]["achieved_goal"][:, 0]).all()
    for step in range(4):  # 4 is seen only in the last next_obs, and never in an obs
        values, counts = np.unique(goals[before["episode_step"] == step, 1], return_counts=True)
        assert values.tolist() == list(range(step + 1, 5))
        assert counts / counts.sum() == pytest.approx(1 / (4 - step), abs=0.06)


def test_the_reward_is_for_where_the_step_led_and_nothing_else_changes():
    before, after = relabel(Walk, share=1)
    assert (
        after["reward"] == np.where(goal_steps(after) == after["episode_step"] + 1, 0, -1)
    ).all()
    assert after["reward"].dtype == np.float32
    changed = {"/obs/desired_goal", "/next_obs/desired_goal", "/reward"}
    assert set(differences(before, after)) == changed


def test_final_takes_the_newest_step_of_an_episode_that_goes_on():
    _, after = relabel(Walk, steps=6, buffer=ReplayBuffer(10), share=1, strategy="final")
    assert (goal_steps(after) == np.where(after["episode_id"] < 3, 4, 2)).all()


@pytest.mark.parametrize("share", [0, 0.8])
def test_only_the_share_is_relabelled(share):
    _, after = relabel(Walk, size=2000, share=share)
    kept = goal_steps(after) == 9
    assert 1 - kept.mean() == pytest.approx(share, abs=0.03 * share)
    assert (after["reward"][kept] == -1).all()


def test_a_step_ends_its_episode_where_it_reaches_the_new_goal():
    _, after = relabel(EndingWalk, share=0.5)
    assert (after["terminated"] == (goal_steps(after) == after["episode_step"] + 1)).all()
    assert 0 < after["terminated"].mean() < 1


class Shifted(EndingWalk):
    """Is never satisfied by a goal in hindsight, so only its other ends remain."""

    def compute_terminated(self, achieved, desired, info):
        return achieved[1] + 10 == desired[1]

    def observe(self):
        obs = super().observe()
        obs["desired_goal"][1] += 10
        return obs

    def compute_reward(self, achieved, desired, info):
        return (achieved[:, 1] + 10 == desired[:, 1]) - 1.0


@pytest.mark.parametrize(("options", "stays"), [({"aim": 3}, False), ({"falls_at": 3}, True)])
def test_an_end_at_the_old_goal_goes_and_a_fall_stays(options, stays):
    before, after = relabel(lambda: Shifted(**options), share=1)
    assert before["terminated"].any()
    assert (after["terminated"] == before["terminated"] & stays).all()


def test_without_compute_terminated_ends_stay_and_one_at_the_goal_is_warned_of():
    class Abstract(Walk):
        @abstractmethod
        def compute_terminated(self, achieved, desired, info):  # as GoalEnv has it
            raise NotImplementedError

    before, after = relabel(lambda: Abstract(falls_at=3), share=1)
    assert before["terminated"].any() and (after["terminated"] == before["terminated"]).all()
    with pytest.warns(RlweaveWarning, match="give the environment compute_terminated"):
        relabel(lambda: Walk(aim=3), share=1)


def test_both_functions_get_the_kept_info_of_their_own_rows():
    class Tiring(Walk):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - self.steps, *rest

        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) - info["steps"]

        def compute_terminated(self, achieved, desired, info):
            return info["steps"] != achieved[1]

    _, after = relabel(Tiring, info_keys=["steps"])
    steps = after["episode_step"] + 1
    assert (after["reward"] == (goal_steps(after) == steps) - 1 - steps).all()
    assert not after["terminated"].any()
    with pytest.raises(EnvError, match=r"KeyError: 'steps'.*info_keys"):
        relabel(Tiring)


def test_nested_goals_reach_the_environment_in_its_own_form():
    class Nested(Walk):
        def __init__(self):
            super().__init__()
            goal = Tuple([Box(0, 1e7, ()), Dict(steps=Discrete(10))])
            self.observation_space = Dict(achieved_goal=goal, desired_goal=goal)

        def observe(self):
            return {k: (x[0], {"steps": int(x[1])}) for k, x in super().observe().items()}

        def compute_terminated(self, achieved, desired, info):
            return achieved[1]["steps"] == desired[1]["steps"]

        def compute_reward(self, achieved, desired, info):
            return self.compute_terminated(achieved, desired, info) - 1.0

    _, after = relabel(Nested)
    arrives = after["obs"]["desired_goal"]["1"]["steps"] == after["episode_step"] + 1
    assert arrives.any()
    assert (after["terminated"] == arrives).all() and (after["reward"] == arrives - 1).all()


def test_priorities_go_to_the_slots_that_were_drawn():
    buffer = PrioritizedReplayBuffer(100, alpha=1)
    relabel(Walk, buffer=buffer)

    def learn(ctx):
        assert (goal_steps(as_arrays(ctx.train_data)) < 9).all() and "weight" in ctx.train_data
        ctx.train_output = {"priority": ctx.train_data.episode_step == 2}

    run_middleware(chain(data_fetcher(buffer, 27), goal_relabeler(buffer, Walk(), share=1), learn))
    assert set(buffer.sample(50).episode_step.tolist()) == {2}


@pytest.mark.parametrize("kind", [SACPolicy, TD3Policy])
def test_a_learner_trains_on_new_rewards_while_the_real_returns_are_logged(kind):
    env, buffer = make_env("rlweave/GoalPoint-v0", env_kwargs={"radius": 1e-6}), ReplayBuffer(200)
    policy = kind(env.observation_space, env.action_space, hidden_sizes=(8,))
    relabeler = goal_relabeler(buffer, gym.make("rlweave/GoalPoint-v0", radius=1e-6))
    with Task(OnlineRLContext()) as task:
        task.use(collector(policy, env, steps=25), data_pusher(buffer))
        ctx = task.use(data_fetcher(buffer, 32), relabeler, trainer(policy)).run(max_env_steps=100)
    summary = ctx.metrics.summary()
    assert (ctx.train_iter, summary["episode/return"].mean) == (3, -50)
    assert summary["hindsight/reward"].mean > -1


def test_it_must_follow_a_fetcher():
    with pytest.raises(WiringError, match="add data_fetcher"):
        Task(OnlineRLContext()).use(goal_relabeler(ReplayBuffer(9), Walk())).check()


def altered(**attributes):
    env = Walk()
    vars(env).update(attributes)
    return env


UNEQUAL = Dict(achieved_goal=Box(0, 1, (2,)), desired_goal=Box(0, 1, (3,)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": gym.make("CartPole-v1")}, "CartPoleEnv is no goal environment.*achieved_goal"),
        ({"env": altered(compute_reward=None)}, "give it the method compute_reward"),
        ({"env": altered(observation_space=UNEQUAL)}, "the same shape"),
        ({"env": make_env(Walk)}, "not by ArrayManager.*gymnasium.make"),
        ({"buffer": ReplayBuffer(9, n_step=3)}, "set n_step to 1"),
        ({"buffer": NamedMix({"a": ReplayBuffer(9)})}, "not in a NamedMix"),
        ({"share": 4}, "share must be between 0 and 1"),
        ({"strategy": "futur"}, "did you mean 'future'"),
    ],
)
def test_what_cannot_be_relabelled_is_refused_when_it_is_built(changes, message):
    with pytest.raises(ConfigError, match=message):
        goal_relabeler(**{"buffer": ReplayBuffer(9), "env": Walk(), **changes})


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: altered(compute_reward=lambda *_: -1.0), EnvError, "one reward for each"),
        (lambda: altered(compute_reward=lambda a, *_: a[:, 0] * np.nan), NonFiniteError, "finite"),
        (
            lambda: gym.wrappers.TransformReward(Walk(), lambda reward: reward / 2),
            ConfigError,
            "gives -1 for a step whose stored reward is -0.5",
        ),
    ],
)
def test_rewards_that_cannot_be_right_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        relabel(make)


class BitFlip(gym.Env):
    """The paper's first task."""

    def __init__(self, bits=12):
        self.observation_space = Dict(
            achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits)
        )
        self.action_space = Discrete(bits)

    compute_reward, compute_terminated = Walk.compute_reward, EndingWalk.compute_terminated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(0, 2, (2, self.action_space.n), np.int8)
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits = self.bits ^ (np.arange(len(self.bits)) == action)
        done = self.compute_terminated(self.bits, self.goal, {})
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, done - 1.0, done, False, {"is_success": done}


@pytest.mark.slow
def test_dqn_learns_to_flip_bits_only_in_hindsight():
    def success(share):
        env, eval_env = (make_env(BitFlip, 8, seed=s, wrappers=["TimeLimit(12)"]) for s in (0, 1))
        options = {"hidden_sizes": (128,), "gamma": 0.9, "learning_rate": 3e-3, "target_period": 50}
        policy = DQNPolicy(env.observation_space, env.action_space, **options)
        buffer = ReplayBuffer(50_000)
        relabeler = goal_relabeler(buffer, BitFlip(), share=share)
        with Task(OnlineRLContext()) as task:
            task.use(collector(policy, env, steps=2, random_steps=2_000), data_pusher(buffer))
            task.use(repeat(data_fetcher(buffer, 128), relabeler, trainer(policy), times=2))
            task.run(max_env_steps=30_000)
        return (
            run_middleware(evaluator(policy, eval_env, episodes=48))
            .eval_output.successes.float()
            .mean()
        )

    assert success(0) < 0.2 < 0.8 < success(0.8)
