import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext, Task, linear
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, NonFiniteError, WiringError, chain
from rlweave.middleware import (
    collector,
    curiosity_rewarder,
    data_fetcher,
    data_pusher,
    trainer,
)
from rlweave.policies import DQNPolicy, RNDModel
from rlweave.testing import FakePolicy, ScriptedEnv, check_middleware, run_middleware
from tests.middleware.helpers import batch, by_env, scripted


class Counter:
    """The novelty of a scripted environment's observation is its step count."""

    def __init__(self):
        self.fitted = []

    def fit_normalizer(self, obs):
        self.fitted += obs.flatten().tolist()

    def novelty(self, obs):
        assert self.fitted[-len(obs) :] == obs.flatten().tolist()
        return obs.flatten()


def one_step():
    return batch(next_obs=[[[2.0]]], reward=[[1.0]], episode_step=[[0]])


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_the_bonus_is_of_the_true_next_observation_and_phantom_steps_do_not_count(mode):
    envs = gym.vector.SyncVectorEnv([lambda: ScriptedEnv([10, 10, 10])], autoreset_mode=mode)
    model, steps = Counter(), 5 if mode is gym.vector.AutoresetMode.NEXT_STEP else 4
    collect = collector(FakePolicy(), make_env(envs), steps=steps)
    ctx = check_middleware(chain(collect, curiosity_rewarder(model, 0.5, weight=2, centered=False)))
    assert model.fitted == [1, 2, 3, 1]
    bonus = 2 * np.array([1, 2, 3, 1]) / np.std([1, 2.5, 4.25, 1])  # the discounted returns
    rewards, valid = ctx.trajectories.reward, ctx.trajectories.valid
    assert rewards[valid].tolist() == pytest.approx(10 + bonus)
    assert rewards.dtype == torch.float32
    assert not rewards[~valid].any()
    logged = ctx.metrics.summary()
    assert logged["episode/return"].mean == 30
    assert logged["curiosity/novelty"].mean == 1.75
    assert logged["curiosity/bonus"].mean == pytest.approx(bonus.mean())


def test_returns_carry_across_collections_and_a_resume():
    def build():
        collect = collector(FakePolicy(), scripted([0, 0, 0], [0]), steps=2)
        return Task(OnlineRLContext()).use(collect, curiosity_rewarder(Counter(), 0.5))

    first, second = build(), build()
    first.run(max_iterations=1)
    second.load_state_dict(first.state_dict())
    mean = np.mean([1, 2, 3, 1, *[1] * 4])
    scaled = (np.array([[3, 1], [1, 1]]) - mean) / np.std([1, 2.5, 4.25, 1, *[1] * 4])
    np.testing.assert_allclose(
        by_env(second.run(max_iterations=2).trajectories.reward), scaled, 1e-6
    )


def test_episodes_share_one_scale():
    collect = collector(FakePolicy(), scripted([0, 0], [0, 0, 0]), episodes=2)
    ctx = check_middleware(chain(collect, curiosity_rewarder(Counter(), 1.0)))
    deviation = np.std([1, 3, 1, 3, 6])
    assert ctx.episodes[0].reward.tolist() == pytest.approx((np.array([1, 2]) - 1.8) / deviation)
    assert ctx.episodes[1].reward.tolist() == pytest.approx((np.array([1, 2, 3]) - 1.8) / deviation)


def test_the_weight_may_be_a_schedule():
    fading = curiosity_rewarder(Counter(), 0.9, weight=linear(4, 0, env_steps=100), centered=False)
    ctx = run_middleware(fading, OnlineRLContext(env_step=75), trajectories=one_step())
    assert ctx.trajectories.reward.item() == 3


def test_single_steps_are_centred_on_those_before_them():
    collect = collector(FakePolicy(), scripted([0, 0, 0]), steps=1)
    ctx = (
        Task(OnlineRLContext())
        .use(collect, curiosity_rewarder(Counter(), 0.0))
        .run(max_env_steps=3)
    )
    assert ctx.trajectories.reward.item() == pytest.approx((3 - 2) / np.std([1, 2, 3]))


def test_with_nothing_real_it_does_nothing():
    model, phantom = Counter(), one_step()
    phantom.valid = torch.tensor([[False]])
    assert run_middleware(curiosity_rewarder(model, 0.9)).trajectories is None
    ctx = run_middleware(curiosity_rewarder(model, 0.9), trajectories=phantom)
    assert (ctx.trajectories.reward.item(), model.fitted) == (1, [])


def test_off_policy_the_buffer_holds_the_bonus():
    env, buffer = scripted([0, 0, 0]), ReplayBuffer(8)
    policy = DQNPolicy(env.observation_space, env.action_space, hidden_sizes=(4,))
    rnd = RNDModel(env.observation_space, hidden_sizes=(4,))
    collect = collector(policy, env, steps=8), curiosity_rewarder(rnd, 0.9), data_pusher(buffer)
    learn = data_fetcher(buffer, 4), trainer(policy), trainer(rnd, name="rnd", counts=False)
    ctx = check_middleware(chain(*collect, *learn))
    assert (buffer[:].reward != 0).all()
    assert buffer[:].reward.sum().item() == pytest.approx(0, abs=1e-4)
    assert (ctx.train_iter, rnd.progress.updates) == (1, 1)


@pytest.mark.parametrize(
    ("novelty", "error", "words"),
    [
        (lambda obs: obs, ConfigError, r"must be \[1\], one a row, not \[1, 1\]"),
        (lambda obs: [np.nan], NonFiniteError, "not finite"),
    ],
)
def test_a_bad_novelty_is_refused(novelty, error, words):
    model = Counter()
    model.novelty = novelty
    with pytest.raises(error, match=words):
        run_middleware(curiosity_rewarder(model, 0.9), trajectories=one_step())


def test_bad_input():
    with pytest.raises(ConfigError, match="such as RNDModel, not FakePolicy"):
        curiosity_rewarder(FakePolicy(), 0.9)
    with pytest.raises(ConfigError, match="weight"):
        curiosity_rewarder(Counter(), 0.9, weight=-1)
    with pytest.raises(ConfigError, match="needs next_obs, episode_step"):
        run_middleware(curiosity_rewarder(Counter(), 0.9), trajectories=batch(reward=[[1.0]]))
    with pytest.raises(WiringError, match="move it before"):
        run_middleware(curiosity_rewarder(Counter(), 0.9), episodes=[batch(advantage=[1.0])])
