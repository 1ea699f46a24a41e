"""One Atari protocol on every backend, with whole, unclipped games and no wasted time."""

import subprocess
import sys
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from ale_py.env import AtariEnv

from rlweave import OnlineRLContext
from rlweave.envs import env_factory, make_env
from rlweave.framework.errors import ConfigError, EnvError
from rlweave.middleware import collector, evaluator
from rlweave.recipes import preset_config
from tests.envs.samples import play

pytestmark = pytest.mark.filterwarnings(
    "error::rlweave.framework.errors.RlweaveWarning", "ignore:.*precision lowered"
)
BACKENDS = pytest.mark.parametrize("vector", ["separate", "native", "envpool"])


class Holds:
    """A policy that always takes one action."""

    def __init__(self, action):
        self.action = action

    def collect(self, obs, **_):
        return np.full(len(obs), self.action), {}


@pytest.mark.parametrize(
    "env", ["ALE/Pong-v5", "Pong-v5", "Pong-v4", "Pong-v0", "PongNoFrameskip-v4", "ale_py:Pong-v4"]
)
@pytest.mark.parametrize("recipe", ["ppo", "dqn"])
def test_row_35_every_spelling_gets_the_preset(recipe, env):
    assert preset_config(recipe, env) == preset_config(recipe, "ALE/Pong-v5").merged({"env": env})
    assert preset_config(recipe, "Hopper-v5").reward_clip is None


def test_row_35_an_old_id_is_found_in_a_new_process():
    code = "from rlweave.envs import make_env; print(make_env('Pong-v4').obs.shape)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "(1, 4, 84, 84)\n", done.stderr


@BACKENDS
def test_row_35_scores_are_unclipped_even_where_learning_is_clipped(vector):
    keywords = {"reward_clipping": True, "max_episode_steps": 120}
    ctx = OnlineRLContext()
    with make_env("ALE/MsPacman-v5", vector=vector, env_kwargs=keywords) as env:
        collector(Holds(3), env, steps=120)(ctx)
        assert env.step_limit == 120
    assert ctx.trajectories.truncated[:, 0].tolist() == [False] * 119 + [True]
    assert set(ctx.trajectories.reward[:, 0].tolist()) == {0, 1}
    pellets = ctx.trajectories.reward.sum().item()
    assert ctx.metrics.summary()["episode/return"].mean == 10 * pellets


@BACKENDS
@pytest.mark.parametrize(
    ("name", "is_sticky"),
    [("Pong-v5", True), pytest.param("Pong-v4", False, marks=pytest.mark.slow)],
)
def test_row_35_actions_stick_as_the_id_says(vector, name, is_sticky):
    keywords = {"noop_max": 0, "stack_num": 2, "img_height": 64, "img_width": 48}
    with make_env(name, 2, vector=vector, env_kwargs=keywords) as env:
        screens = [env.step(np.full(2, 2 + t % 2)).transition["next_obs"] for t in range(40)]
    assert screens[0].shape == (2, 2, 64, 48)
    assert any((first != second).any() for first, second in screens) == is_sticky


@BACKENDS
def test_rows_35_and_36_an_idle_breakout_ends_and_is_scored_as_one_game_of_five_lives(vector):
    ctx = OnlineRLContext()
    with make_env("ALE/Breakout-v5", vector=vector, env_kwargs={"episodic_life": True}) as env:
        steps = []
        while not ctx.env_episode and ctx.env_step < 600:
            collector(Holds(0), env, steps=1)(ctx)
            steps.append(ctx.arrays("trajectories"))
        assert sum(step["terminated"].item() for step in steps) == 5
        assert sum(step["episode_step"].item() == 0 for step in steps) == 5
        assert len({step["episode_id"].item() for step in steps}) == 5
        assert ctx.metrics.summary()["episode/length"].mean == len(steps)
        env.forget()
        evaluator(Holds(0), env, episodes=1, max_episode_steps=600)(ctx)
    assert ctx.eval_output.lengths.tolist() == [len(steps)]


@pytest.mark.parametrize(
    ("recipe", "changes", "ends"),
    [
        ("ppo", {}, 5),
        ("pqn", {"vector": "native"}, 5),
        ("dqn", {"env_kwargs": {"terminal_on_life_loss": False}}, 1),
        ("rainbow", {"env_kwargs": {"obs_type": "ram"}}, 1),
    ],
)
def test_the_presets_end_an_episode_at_a_lost_life_unless_keywords_decide(recipe, changes, ends):
    ctx, terminations = OnlineRLContext(), 0
    with preset_config(recipe, "ALE/Breakout-v5").merged(changes).make_env(1) as env:
        while not ctx.env_episode:
            collector(Holds(1), env, steps=1)(ctx)
            terminations += ctx.arrays("trajectories")["terminated"].item()
    assert terminations == ends


def preprocessed_by_hand():
    game = gym.make("ALE/Breakout-v5", frameskip=1)
    return gym.wrappers.AtariPreprocessing(game, terminal_on_life_loss=True)


def test_row_35_gymnasiums_own_life_loss_setting_plays_the_game_out():
    with make_env(preprocessed_by_hand) as env:
        steps = [env.step(np.ones(1, int)) for _ in range(150)]
    (end,) = [t for t, step in enumerate(steps) if step.ended is not None and len(step.ended)]
    assert sum(step.transition["terminated"][0] for step in steps[: end + 1]) == 5
    assert steps[end].lengths == end + 1


class EndsWithALife(gym.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, info["lives"] < 5, truncated, info


def test_row_35_what_would_give_other_scores_is_refused():
    import envpool

    with (
        make_env("ALE/Breakout-v5", wrappers=[EndsWithALife]) as env,
        pytest.raises(EnvError, match="episodic_life"),
    ):
        play(env, 200)
    with pytest.raises(ConfigError, match="with episodic_life"):
        make_env(envpool.make_gymnasium("Pong-v5", episodic_life=True))
    with patch.dict(gym.vector.VectorEnv.metadata), pytest.raises(ConfigError, match="clipping"):
        make_env(gym.make_vec("ALE/Pong-v5"))
    with pytest.raises(ConfigError, match="vector='separate'"):
        make_env("ALE/Pong-v5", vector="native", env_kwargs={"frameskip": 2})
    with pytest.raises(ConfigError, match="noop_max would do nothing"):
        make_env("ALE/Pong-v5", env_kwargs={"obs_type": "ram", "noop_max": 3})


@pytest.mark.parametrize(
    ("game", "keywords"),
    [
        ("ALE/Breakout-v5", {"episodic_life": True, "continuous": True}),
        pytest.param("ALE/Breakout-v5", {"obs_type": "ram"}, marks=pytest.mark.slow),
        (preprocessed_by_hand, {}),
    ],
)
def test_row_36_no_reset_loads_the_rom_and_resume_stays_exact(game, keywords):
    with (
        make_env(game, env_kwargs=keywords, wrappers=["TimeLimit(50)"]) as env,
        make_env(game, env_kwargs=keywords, wrappers=["TimeLimit(50)"]) as other,
        patch.object(AtariEnv, "load_game", side_effect=AssertionError),
    ):
        play(env, 90)
        other.load_state_dict(env.state_dict())
        np.testing.assert_equal(play(other, 20), play(env, 20))
        np.testing.assert_equal(other.state_dict(), env.state_dict())


def test_row_36_a_quick_reset_starts_the_game_that_a_full_one_does():
    keywords = {"repeat_action_probability": 0.0, "obs_type": "ram"}
    ours = env_factory("ALE/Seaquest-v5", {**keywords, "auto_fire": False})()
    theirs = gym.make("ALE/Seaquest-v5", **keywords)
    for seed in range(2):
        np.testing.assert_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        for action in np.random.default_rng(seed).integers(18, size=100):
            np.testing.assert_equal(ours.step(action)[:4], theirs.step(action)[:4])


def test_row_35_the_spec_that_a_dataset_stores_builds_the_same_game():
    ours = env_factory("Breakout-v0")()
    again = gym.make(gym.envs.registration.EnvSpec.from_json(ours.spec.to_json()))
    np.testing.assert_equal(ours.reset(seed=3)[0], again.reset(seed=3)[0])
    for action in np.random.default_rng(0).integers(4, size=40):
        np.testing.assert_equal(ours.step(action)[:4], again.step(action)[:4])
