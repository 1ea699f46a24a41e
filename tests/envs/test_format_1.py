"""Runs and datasets of format 1 keep the environments that they had."""

import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from rlweave.data import Demonstrations, save_demonstrations
from rlweave.envs import make_env
from rlweave.envs.gym.backend import episode_seed
from rlweave.recipes import load_config
from tests.envs.samples import play

pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning", "ignore:.*precision lowered"
)


@pytest.fixture
def stored(tmp_path):
    def load(*lines):
        (tmp_path / "config.toml").write_text("\n".join(["format = 1", 'recipe = "ppo"', *lines]))
        return load_config(tmp_path / "config.toml")

    return load


def assert_plays_as(config, plain, steps):
    plain.reset(seed=episode_seed(0, 0, 0))
    with config.make_env(1) as env:
        for step in play(env, steps):
            np.testing.assert_equal(step["next_obs"][0], plain.step(step["action"][0])[0])


def test_atari_keeps_gymnasiums_own_rules(stored):
    config = stored('env = "ALE/Breakout-v5"')
    config.make_env(1).close()  # which registers the id
    screens = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1))
    assert_plays_as(config, gym.wrappers.FrameStackObservation(screens, 4), 30)


def test_envpools_atari_keeps_its_own_rules(stored):
    with stored('env = "Pong-v5"', 'vector = "envpool"').make_env(1) as env:
        assert env._backend._env.unwrapped.config["repeat_action_probability"] == 0


def test_normalize_observation_stays_a_wrapper(stored):
    config = stored('env = "Pendulum-v1"', 'wrappers = ["NormalizeObservation"]')
    assert_plays_as(config, gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")), 10)


def test_text_for_a_switch_stays_true(stored):
    config = stored('env = "FrozenLake-v1"', 'env_kwargs = { is_slippery = "no" }')
    assert len(config.make_env(1).call("P")[0][0][0]) == 3


def test_other_runs_change_only_in_a_timeout_that_did_nothing(stored):
    config = stored('env = "CartPole-v1"', 'wrappers = ["NormalizeReward"]', "env_timeout = 0.001")
    assert (config.env_as_is, config.env_timeout) == (False, 120)
    assert stored('env = "CartPole-v1"', "env_timeout = 5", "env_workers = 1").env_timeout == 5


def test_a_state_without_todays_entries_is_restored():
    with make_env("CartPole-v1", 2) as env, make_env("CartPole-v1", 2) as other:
        play(env, 30)
        state = env.state_dict()
        del state["running"]["earlier_steps"]
        for single in state["running"]["envs"]:
            del single["space_random"], single["global_streams"], single["attributes"]
        other.load_state_dict(state)
        np.testing.assert_equal(play(other, 30), play(env, 30))


def test_minari_recovers_a_bundled_task_by_its_former_entry_point(tmp_path):
    with make_env("rlweave/Catch-v0") as env:
        shown = Demonstrations(env.observation_space, env.action_space, play(env, 1))
    spec = dataclasses.replace(gym.spec("rlweave/Catch-v0"), entry_point="rlweave.envs.catch:Catch")
    save_demonstrations(shown, tmp_path, env_spec=spec)
    code = "import minari, sys; print(minari.MinariDataset(sys.argv[1]).recover_environment())"
    command = [sys.executable, "-c", code, str(tmp_path / "data")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "<Catch<rlweave/Catch-v0>>" in done.stdout, done.stderr
