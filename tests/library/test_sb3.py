"""Models of Stable-Baselines3, taken over."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rlweave import train
from rlweave.framework import ConfigError
from rlweave.policies import from_sb3

UNEQUAL = Box(np.float32([-1, 0, 2]), np.float32([3, 0.5, 7]))
WIDE = Box(-50, 90, (4,))
pytestmark = pytest.mark.filterwarnings("ignore:We recommend you to use a symmetric")


def task(observations, actions):
    class Noise(gym.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return observations.sample(), {}

        def step(self, action):
            self.steps += 1
            return observations.sample(), 30.0 * self.steps, False, self.steps == 8, {}

    observations.seed(0)
    return Noise


def trained(name, env, scaling=None, **options):
    vector = DummyVecEnv([env])
    vector = vector if scaling is None else VecNormalize(vector, **scaling)
    own = {"n_steps": 32} if name == "PPO" else {"learning_starts": 16, "buffer_size": 99}
    kind = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    options = {"policy_kwargs": {"net_arch": [16, 8]}, "learning_rate": 0.003} | own | options
    return getattr(sb3, name)(kind, vector, batch_size=16, seed=0, **options).learn(32)


@pytest.mark.parametrize("scaling", [None, {"clip_obs": 1.5, "epsilon": 0.1}])
@pytest.mark.parametrize(
    ("name", "observations", "actions"),
    [
        ("PPO", WIDE, UNEQUAL),
        ("PPO", Dict(b=Box(0, 1, (3, 3)), a=WIDE), MultiDiscrete([2, 3])),
        ("SAC", WIDE, UNEQUAL),
        ("TD3", WIDE, UNEQUAL),
        ("DQN", WIDE, Discrete(3)),
    ],
)
def test_it_acts_as_the_model_does_and_trains_on(cli, name, observations, actions, scaling):
    env = task(observations, actions)
    model = trained(name, env, scaling)
    model.save("model")
    normalizer = model.get_vec_normalize_env()
    policy = from_sb3(getattr(sb3, name).load("model"), normalizer)
    seen = [observations.sample() for _ in range(50)]
    given = [normalizer.normalize_obs(x) if scaling else x for x in seen]
    expected = [model.predict(x, deterministic=True)[0] for x in given]
    settings = {"env": env, "init_from": policy, "eval_env_steps": None, "batch_size": 16}
    settings |= {"collect_steps": 4} | ({} if name == "PPO" else {"random_steps": 16})
    for each in (policy, train(name.lower(), **settings, max_env_steps=0).policy):
        np.testing.assert_allclose([each.act(x) for x in seen], expected, atol=1e-5, rtol=0)
    run = train(name.lower(), **settings, max_env_steps=64)
    assert run.metrics()["train_iter"].max() > 0
    before, after = (next(each.critic.parameters()) for each in (policy, run.policy))
    assert 0 < (before - after).abs().max() < 0.2


def test_ppos_noise_and_each_critics_values_are_in_the_tasks_units():
    obs = np.stack([WIDE.sample() for _ in range(4)])
    for name in ("PPO", "SAC"):
        model = trained(name, task(WIDE, UNEQUAL), {})
        policy, scaling = from_sb3(model), model.get_vec_normalize_env()
        theirs, ours = torch.tensor(scaling.normalize_obs(obs)), torch.tensor(obs)
        if name == "PPO":
            deviation = policy.log_std.exp() * policy.layout.radius
            torch.testing.assert_close(deviation, model.policy.log_std.exp())
            expected = model.policy.predict_values(theirs)[:, 0]
            found = policy.values({"obs": ours, "next_obs": ours, "reward": torch.zeros(4)})[0]
        else:
            expected = torch.cat(model.critic(theirs, torch.ones(4, 3)), 1).T
            found = policy.q_values(ours, torch.tensor(UNEQUAL.high).expand(4, 3))
        expected = scaling.unnormalize_reward(expected.detach().numpy())
        np.testing.assert_allclose(found.detach(), expected, rtol=1e-4)


def test_what_is_not_the_default_is_refused():
    env = task(WIDE, UNEQUAL)
    changed = trained("PPO", env)
    changed.policy.pi_features_extractor.register_forward_hook(lambda m, x, y: -y)
    for model, words in (
        ("model.zip", "not a str; load a file with Stable-Baselines3 itself"),
        (trained("PPO", env, use_sde=True), "gSDE"),
        (trained("PPO", env, policy_kwargs={"net_arch": {"pi": [4], "vf": [5]}}), "the layers"),
        (trained("PPO", env, policy_kwargs={"activation_fn": torch.nn.GELU}), "has GELU"),
        (changed, "acts otherwise"),
    ):
        with pytest.raises(ConfigError, match=words):
            from_sb3(model)
