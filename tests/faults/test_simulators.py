"""Rows 53 to 56: a simulator's flags, groups, evaluations and random numbers."""

import json
import random
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.envs import make_env
from rlweave.framework import ConfigError, RlweaveWarning
from rlweave.framework.batch import as_dict
from rlweave.framework.tree import first_leaf
from rlweave.middleware import collector, curriculum, evaluator
from rlweave.middleware.learners.streams import part_streams
from rlweave.policies import (
    DQNPolicy,
    PQNPolicy,
    RainbowPolicy,
    SACPolicy,
    ShieldedPolicy,
)
from rlweave.policies.algorithms.ppo import adapted_rate
from rlweave.testing import FakePolicy
from tests.agents.worlds import Bazaar
from tests.cli.conftest import cli  # noqa: F401
from tests.tensor import packages
from tests.tensor.fakes import Counter, box
from tests.tensor.pipelines import build
from tests.tensor.test_conventions import collect, manager, policy_for

# ruff: noqa: F811

AGED = [packages.isaac_lab, packages.Mjlab, packages.RslRlWrapper, packages.VecEnv]


@pytest.mark.parametrize("factory", AGED[:3])
def test_row_53_under_a_finite_horizon_the_last_step_is_a_true_end(factory):
    data = collect(manager(factory, env_kwargs={"finite": True})).trajectories
    assert data.valid.all() and not data.truncated.any()
    assert data.terminated.T.tolist() == [[False, False, True] * 2] * 2


def test_row_53_success_in_maniskill_costs_no_later_reward():
    """Try: a reward of 1 for ever, γ 0.5, and success after one step. Right: a value of 2."""
    env = manager(packages.ManiSkill, 1, env_kwargs={"lengths": (1,)})
    env.simulator.base.advance = lambda ages: (torch.ones(1), *torch.tensor([[True], [False]]))
    run = build("ppo", env, gamma=0.5, learning_rate=0.01)
    data = run.task.run(max_iterations=20).trajectories
    assert run.policy.values(data)[0].mean().item() == pytest.approx(2, abs=0.05)


class SingleManiSkill(gym.Env):
    __module__ = "mani_skill.envs.sapien_env"
    observation_space = action_space = box(1)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, True, False, {"success": True}


def test_row_53_maniskills_single_environments_are_read_alike():
    data = collect(make_env(SingleManiSkill)).trajectories
    assert data.truncated.all() and not data.terminated.any() and (data.next_obs == 1).all()


def test_row_53_the_rate_does_not_rise_at_a_divergence_of_0():
    assert adapted_rate(1e-3, 0.0, 0.01) == 1e-3
    assert adapted_rate(1e-3, torch.zeros(()), 0.01).item() == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("groups", "actor", "critic"),
    [
        ("policy critic", "policy", "policy critic"),
        ("actor critic", "actor", "critic"),
        ("state privileged_state", "state", "privileged_state"),
        ("policy privileged", "policy", "policy privileged"),
        ("proprio camera teacher", "proprio camera", "proprio camera teacher"),
        ("state rgb", "", ""),
    ],
)
def test_row_54_groups_are_shared_out_by_their_names(groups, actor, critic):
    env = manager(packages.isaac_lab, env_kwargs={"widths": dict.fromkeys(groups.split(), 2)})
    options = policy_for(env).options
    assert (options.actor_keys, options.critic_keys) == (
        tuple(actor.split()),
        tuple(critic.split()),
    )


def test_row_54_the_agents_config_decides_and_a_doubt_is_said():
    widths = {"policy": 1, "proprio": 2, "critic": 3}
    agent = "tests.tensor.packages:DexterousAgent"
    options = policy_for(manager(partial(packages.isaac_lab, agent=agent, widths=widths))).options
    assert (options.actor_keys, options.critic_keys) == (
        ("policy", "proprio"),
        ("policy", "critic"),
    )
    env = manager(partial(packages.isaac_lab, widths=widths))
    with pytest.warns(RlweaveWarning, match="sees only policy, and not proprio"):
        assert policy_for(env).acting_keys == ("policy",)
    assert policy_for(env, actor_keys=["*"]).acting_keys == ()


def shielded(*spaces, **options):
    return ShieldedPolicy(SACPolicy(*spaces, **options), **options)


@pytest.mark.parametrize("kind", [DQNPolicy, PQNPolicy, RainbowPolicy, shielded])
def test_row_54_a_policy_whose_networks_all_act_sees_no_privileged_group(kind):
    seen = manager(packages.isaac_lab).observation_space
    does = gym.spaces.Box(-1, 1, (1,)) if kind is shielded else gym.spaces.Discrete(2)
    assert does.contains(kind(seen, does, hidden_sizes=(8,)).act({"policy": np.ones(1, "f")}))


TRAIN = "train ppo --vector tensor --env tests.tensor.packages:isaac_lab --num-envs 2 --epochs 1"
TRAIN += " --collect-steps 4 --max-env-steps 8 --policy.hidden-sizes 4 --run-dir r"


def test_row_54_a_run_says_who_sees_what(cli):
    assert "the actor sees policy; the critic sees policy, critic" in cli(*TRAIN.split()).out


def test_row_54_a_run_of_format_2_keeps_its_groups(cli, tmp_path):
    cli(*TRAIN.split(), "--policy.critic-keys", "critic")
    text = (tmp_path / "r/config.toml").read_text().replace("format = 3", "format = 2")
    (tmp_path / "r/config.toml").write_text(text.replace('    "critic",\n', ""))
    with pytest.warns(RlweaveWarning, match="not exact"):
        cli("resume", "r", "--max-env-steps", "16")
    assert load_policy("r").options.critic_keys == ("critic",)


def scored(env, episodes, policy=None):
    evaluator(policy or policy_for(env), env, episodes=episodes)(ctx := OnlineRLContext())
    return ctx.eval_output


@pytest.mark.parametrize("factory", [*AGED, partial(packages.isaac_lab, staggers=True)])
def test_row_55_training_starts_at_random_ages_and_only_whole_episodes_are_scored(factory):
    env = manager(factory, 64, env_kwargs={"lengths": (20,)})
    assert scored(env, 64).returns.tolist() == [20] * 64
    ctx = collect(manager(factory, 64, env_kwargs={"lengths": (20,)}), 45)
    assert len(ctx.trajectories.truncated[:20].nonzero()[:, 0].unique()) > 10
    returns = ctx.metrics.summary()["episode/return"]
    assert (returns.min, returns.max) == (20, 20) and returns.n > 90


class Proxy:
    """Passes on reads, as wrappers of the old Gym do."""

    def __init__(self, num_envs):
        self.unwrapped = packages.Mjlab(num_envs)

    def __getattr__(self, name):
        return getattr(self.unwrapped, name)


@pytest.mark.parametrize("factory", [*AGED, Proxy, packages.ManiSkill])
def test_row_55_an_evaluation_in_place_follows_no_curriculum(factory):
    env = manager(factory)
    policy, rewards = policy_for(env), []
    task = Task(OnlineRLContext()).use(curriculum(pay=5.0), collector(policy, env, steps=6))
    task.use(lambda ctx: rewards.append(ctx.trajectories.reward.mean().item()))
    task.use(evaluator(policy, env, episodes=2)).run(max_iterations=2)
    assert (task.ctx.eval_value, rewards) == (3, [5, 5])


def test_row_55_an_evaluation_in_place_leaves_the_simulators_own_curriculum():
    env = manager(packages.isaac_lab)
    ctx, base = collect(env), env.simulator.base
    before = base.curriculum_manager.levels.tolist(), base.common_step_counter
    evaluator(policy_for(env), env, episodes=6)(ctx)
    env.obs  # noqa: B018
    assert ctx.eval_value == 3
    assert (base.curriculum_manager.levels.tolist(), base.common_step_counter) == before
    collect(env)
    assert base.curriculum_manager.levels.tolist() != before[0]


def test_row_55_playgrounds_keys_are_drawn_again_for_each_round(jax):
    env, starts = manager(packages.Playground, 3), []
    for episode in (0, 1, 0):
        env.reset(episode=episode)
        starts.append(env.obs["privileged_state"][:, 1].tolist())
    assert len({*starts[0], *starts[1]}) == 6 and starts[2] == starts[0]
    assert len(scored(env, 9).returns) == 9


def test_row_55_repeated_episodes_count_once(cli):
    with pytest.warns(RlweaveWarning, match="only 3 distinct episodes"):
        assert len(scored(manager(packages.FixedStarts, 3), 9).returns) == 3
    cli(*TRAIN.replace("isaac_lab", "FixedStarts").split())
    assert len(json.loads(cli("eval", "r", "--episodes", 30, "--json").out)["returns"]) == 30


@pytest.mark.parametrize("kind", ["single", "wrapped", "vector", "world"])
def test_row_55_one_environment_cannot_serve_two_managers(kind):
    built = {"vector": gym.make_vec("CartPole-v1", 2), "world": Bazaar()}
    env = built.get(kind) or gym.make("CartPole-v1")
    wrap = gym.wrappers.RecordEpisodeStatistics if kind == "wrapped" else lambda x: x
    one, other = (make_env(env if kind == "vector" else lambda: wrap(env)) for _ in range(2))
    policy = FakePolicy()
    task = Task(OnlineRLContext()).use(collector(policy, one, steps=2), evaluator(policy, other))
    with pytest.raises(ConfigError, match="step the same environment"):
        task.run(max_iterations=1)
    assert task.ctx.env_step == 0


def test_row_55_an_episode_that_a_worker_cuts_short_is_not_scored(tmp_path):
    class Frail(gym.Env):
        observation_space = action_space = box(1)

        def reset(self, seed=None, options=None):
            self.steps = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            self.steps += 1
            if self.steps == 3 and (tmp_path / "crash").exists():
                shutil.rmtree(tmp_path / "crash")
                raise RuntimeError
            return np.zeros(1, np.float32), 1.0, self.steps == 5, False, {}

    (tmp_path / "crash").mkdir()
    with make_env(Frail, workers=1, restart=True) as env, pytest.warns(RlweaveWarning):
        output = scored(env, 1)
    assert (output.returns.tolist(), output.lengths.tolist()) == ([5], [5])


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": np.random.rand,
    "python": random.random,
}


@pytest.mark.parametrize("has_reset", [True, False])
@pytest.mark.parametrize("draw", DRAWS)
def test_row_56_steps_seeds_and_learners_differ_and_a_seed_repeats(draw, has_reset, monkeypatch):
    class Noisy(packages.FixedStarts if has_reset else packages.VecEnv):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            self.mass = DRAWS[draw]()

        def advance(self, ages):
            self.pay = DRAWS[draw]()
            return super().advance(ages)

    def drawn(seed, rank=0):
        monkeypatch.setenv("RANK", str(rank))
        part_streams([env := manager(Noisy, 1, seed=seed)], rank)
        return [*env.call("mass"), *collect(env, 4).trajectories.reward.ravel().tolist()]

    assert len({*drawn(0), *drawn(1), *drawn(0, rank=1), *drawn(1, rank=1)}) == 20
    assert drawn(0) == drawn(0)


def test_row_56_each_learners_factory_gets_its_own_seed(monkeypatch):
    keys = []
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        keys += manager(packages.FixedStarts, seed=7).call("key")
    assert keys[0] == 7 and len({*keys}) == 3


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_row_56_a_simulator_may_set_torchs_default_device(name):
    """Older releases of Genesis do, as they start. "meta" stands in for their GPU."""

    class Moving(Counter):
        def step(self, action):
            assert torch.zeros(1).is_meta
            return super().step(action)

    def factory(num_envs):
        made = Moving(num_envs, discrete=name == "dqn")
        torch.set_default_device("meta")
        return made

    try:
        run = build(name, manager(factory))
        assert first_leaf(as_dict(run.task.run(max_iterations=2).trajectories)).is_cpu
        assert torch.zeros(1).is_cpu
    finally:
        torch.set_default_device(None)


def test_row_55_without_a_reset_no_episode_crosses_between_training_and_evaluation():
    class Latched(packages.VecEnv):
        """It reads its level when an episode begins."""

        level, latched = 1.0, 1.0

        def step(self, action):
            obs, reward, ended, extras = super().step(action)
            reward, self.latched = (
                reward * self.latched,
                torch.where(ended, self.level, self.latched),
            )
            return obs, reward, ended, extras

    env, scores = manager(Latched, 8), []
    policy = policy_for(env)
    task = Task(OnlineRLContext()).use(curriculum(level=5.0), collector(policy, env, steps=7))
    task.use(evaluator(policy, env, episodes=8), lambda ctx: scores.append(ctx.eval_value))
    task.run(max_iterations=1).metrics.drain()
    returns = task.run(max_iterations=4).metrics.summary()["episode/return"]
    assert (scores, returns.min, returns.max) == ([3] * 4, 15, 15)
