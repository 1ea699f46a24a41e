"""Several steps in one graph give what the same steps give one by one."""

import shutil
from pathlib import Path

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch.testing import assert_close

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.envs.tensor import PureSimulator
from rlweave.framework import EnvError, NonFiniteError
from rlweave.framework.batch import as_dict
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.framework.tree import map_leaves
from rlweave.middleware import collector
from rlweave.policies import PPOPolicy
from rlweave.recipes import RECIPES, load_config
from tests.policies.cases import NEEDS_ACCEL
from tests.runs import differences
from tests.tensor.pipelines import KINDS, build


class Drift(PureSimulator):
    """A user's task with nested spaces, a nested state, noise in its steps, and both ends."""

    single_observation_space = Dict(place=Box(-9, 9, (2,)), side=Discrete(2))
    single_action_space = Tuple([Discrete(3), Box(-1, 1, (2,))])
    noise_size, step_noise_size, poison = 2, 1, 1.0

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, max_episode_steps=5)

    def start(self, noise):
        return {"place": noise - 0.5, "energy": torch.ones_like(noise[:, 0])}

    def advance(self, state, action, noise):
        place = state["place"] + 0.2 * action[0][:, None] * action[1] + 0.1 * noise
        energy = state["energy"] - 0.4 * noise[:, 0]
        return {"place": place, "energy": energy}, place.sum(1) * self.poison, energy < 0

    def observe(self, state):
        return {"place": state["place"], "side": (state["place"][:, 0] > 0).long()}


def manager(task, num_envs=3):
    keywords = {"max_episode_steps": 11} if isinstance(task, str) else {}
    return make_env(task, num_envs, vector="tensor", env_kwargs=keywords)


def rollouts(name, task, *, is_fused, num_envs=3, steps=12, **options):
    env, found = manager(task, num_envs), []
    policy = KINDS[name](env.observation_space, env.action_space, hidden_sizes=(8,), **options)
    between = [] if is_fused else [lambda ctx: None]
    ctx = (
        Task(OnlineRLContext())
        .use(collector(policy, env, steps=steps, after_step=between))
        .use(lambda ctx: found.append(map_leaves(torch.clone, as_dict(ctx.trajectories))))
        .run(max_iterations=3)
    )
    assert ("fused" in policy.paths()["acting"]) == is_fused
    counts = ctx.env_step, ctx.env_episode
    logged = {name: list(summary) for name, summary in ctx.metrics.summary().items()}
    moments = [each.moments for _, each in policy.prepare.normalizers()]
    statistics = [(each.count, each.mean, each.variance) for each in moments]
    return policy, [found, counts, logged, statistics]


CASES = [
    ("ppo", "CartPole-v1"),
    ("recurrent", "Pendulum-v1"),
    ("dqn", "Acrobot-v1"),
    ("sac", "Pendulum-v1"),
    ("td3", "Pendulum-v1"),
    ("ppo", Drift),
    ("recurrent", Drift),
]


@pytest.mark.parametrize(("name", "task"), CASES)
@pytest.mark.parametrize("num_envs", [3, 700])
def test_a_fused_rollout_is_the_stepped_one_across_episode_ends(name, task, num_envs):
    (_, fused), (_, stepped) = (
        rollouts(name, task, is_fused=x, num_envs=num_envs) for x in (True, False)
    )
    assert fused[1][1] >= 3 * num_envs
    assert_close(fused, stepped, rtol=1e-4, atol=1e-5)


@NEEDS_ACCEL
@pytest.mark.parametrize(
    ("name", "task"), [CASES[0], *(pytest.param(*x, marks=pytest.mark.slow) for x in CASES[1:])]
)
def test_a_compiled_one_is_too(name, task):
    policy, fused = rollouts(name, task, is_fused=True, steps=22, compile=True)
    assert "2 steps at a time, compiled, and called directly" in policy.paths()["acting"]
    assert_close(fused, rollouts(name, task, is_fused=False, steps=22)[1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "task"), CASES)
def test_a_fused_run_resumes_exactly(name, task):
    whole, first, second = (build(name, manager(task)) for _ in range(3))
    whole.task.run(max_iterations=5)
    first.task.run(max_iterations=2)
    second.task.load_state_dict(first.task.state_dict())
    second.task.run(max_iterations=5)
    assert "fused" in second.policy.paths()["acting"]
    assert differences(second.task.state_dict(), whole.task.state_dict()) == []


@pytest.mark.parametrize("between", [[], [lambda ctx: None]])
def test_a_fault_is_named_alike_on_both_paths(between):
    class Poisoned(Drift):
        poison = float("nan")

    class Unflagged(Drift):
        def advance(self, state, action, noise):
            state, reward, ended = super().advance(state, action, noise)
            return state, reward, ended.float()

    for task, error, words in (
        (Poisoned, NonFiniteError, "reward of environment 0 .* at step 0 "),
        (Unflagged, EnvError, "a boolean for each environment"),
    ):
        env = manager(task)
        policy = PPOPolicy(env.observation_space, env.action_space)
        with pytest.raises(error, match=words):
            collector(policy, env, steps=4, after_step=between)(OnlineRLContext())


def test_a_task_or_a_policy_with_steps_of_its_own_is_not_fused():
    class Doubled(Drift):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, torch.full_like(reward, 2.0), *rest

    class Counting(PPOPolicy):
        calls = 0

        def collect(self, obs, **keywords):
            Counting.calls += 1
            return super().collect(obs, **keywords)

    assert build("ppo", manager(Doubled)).task.run(max_iterations=1).trajectories.reward.eq(2).all()
    build("ppo", manager(Drift), kind=Counting).task.run(max_iterations=1)
    assert Counting.calls == 6


def test_a_run_of_0_2_0_on_a_bundled_task_goes_on_from_its_states(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/tensor-format-2", tmp_path / "run")
    running = read_last_checkpoint(folder)["objects"]["env"]["running"]
    with RECIPES["ppo"].build(load_config(folder / "config.toml"), folder) as task:
        ctx = task.resume(folder).run(max_iterations=task.ctx.iteration + 1)
    steps = ctx.trajectories
    assert torch.equal(steps.obs[0], running["obs"][0])
    assert torch.equal(steps.episode_step[0], running["episode_step"])
    # A step of Euler's method moves the cart by its speed, so the hidden state was kept too.
    assert_close(steps.next_obs[0, :, 0], steps.obs[0, :, 0] + 0.02 * steps.obs[0, :, 1])
