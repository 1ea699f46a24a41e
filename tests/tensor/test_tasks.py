"""The bundled tensor tasks, beside Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave.envs import make_env

TASKS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1"]


def lively_actions(name, env):
    """Random, but for half of the acrobots, which pump themselves up until they terminate."""
    action = env.random_action()
    if name == "Acrobot-v1":
        action[::2] = (env.obs[::2, 5] > 0) * 2
    return action * 1.5 if name == "Pendulum-v1" else action  # also beyond the bounds


def assert_follows_gymnasium(name, device="cpu", **keywords):
    env = make_env(name, 4, vector="tensor", device=device, env_kwargs=keywords)
    singles, ends = [gym.make(name, **keywords) for _ in range(4)], set()
    assert (env.observation_space, env.action_space) == (
        singles[0].observation_space,
        singles[0].action_space,
    )
    for single in singles:
        single.reset(seed=0)
    for _ in range(510):
        action = lively_actions(name, env)
        states = env.call("states")[0].double().cpu().numpy()  # chaos would grow rounding
        step = {key: x.cpu() for key, x in env.step(action).transition.items()}
        for k, single in enumerate(singles):
            single.unwrapped.state = states[k]
            obs, reward, *flags, _ = single.step(action[k].cpu().numpy()[()])
            np.testing.assert_allclose(step["next_obs"][k], obs, atol=2e-4)
            assert step["reward"][k].item() == pytest.approx(reward, abs=1e-4)
            assert [step["terminated"][k], step["truncated"][k]] == flags
            if any(flags):
                ends.add("terminated" if flags[0] else "truncated")
                single.reset()
    return ends


@pytest.mark.parametrize(
    ("name", "keywords", "ends"),
    [
        ("CartPole-v1", {"max_episode_steps": 25}, {"terminated", "truncated"}),
        ("Pendulum-v1", {}, {"truncated"}),
        ("Pendulum-v1", {"g": 3.0}, {"truncated"}),
        ("Acrobot-v1", {}, {"terminated", "truncated"}),
    ],
)
def test_each_step_is_gymnasiums(name, keywords, ends):
    assert assert_follows_gymnasium(name, **keywords) == ends


@pytest.mark.parametrize("name", TASKS)
def test_episodes_start_as_gymnasiums_do_and_by_their_seed(name):
    ours = make_env(name, 2000, vector="tensor").obs
    single = gym.make(name)
    theirs = np.stack([single.reset(seed=seed)[0] for seed in range(2000)])
    for share in (0, 0.25, 0.75, 1):
        gap = np.quantile(ours, share, axis=0) - np.quantile(theirs, share, axis=0)
        assert (abs(gap) < 0.06 * np.ptp(theirs, axis=0)).all()
    assert torch.equal(ours, make_env(name, 2000, vector="tensor").obs)
    assert not torch.equal(ours, make_env(name, 2000, vector="tensor", seed=1).obs)


def test_a_parameter_changes_the_physics_and_is_saved():
    def speed(env):
        return env.step(torch.ones(1, dtype=torch.int64)).transition["next_obs"][0, 1].item()

    usual, strong, resumed = (make_env("CartPole-v1", vector="tensor") for _ in range(3))
    strong.set_parameters(force_mag=20.0)
    resumed.load_state_dict(strong.state_dict())
    assert speed(strong) == speed(resumed) == pytest.approx(speed(usual) + 0.195, abs=0.002)
