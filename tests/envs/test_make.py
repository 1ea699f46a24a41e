import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import SyncVectorEnv

from rlweave.envs import make_env
from rlweave.framework.errors import ConfigError, EnvError, MissingExtraError
from tests.envs.samples import Counter, play, real


def test_an_id_plays_as_gymnasium_does():
    with make_env("Pendulum-v1", env_kwargs={"g": 3.0, "max_episode_steps": 4}) as env:
        steps = play(env, 4)
    cos, sin, speed = steps[0]["obs"][0]
    reference = gym.make("Pendulum-v1", g=3.0).unwrapped
    reference.state = np.array([np.arctan2(sin, cos), speed], float)
    for step in steps:
        obs, reward, *_ = reference.step(step["action"][0])
        np.testing.assert_allclose(step["next_obs"][0], obs, atol=1e-5)
        assert step["reward"][0] == pytest.approx(reward, abs=1e-4)
    assert real(steps, 0, "terminated", "truncated") == [(False, False)] * 3 + [(False, True)]


def test_a_module_registers_its_own_id(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'tests.envs.samples:Counter')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        for workers in (0, 1):
            with make_env("my_tasks:Mine-v0", env_kwargs={"length": 2}, workers=workers) as env:
                assert real(play(env, 3), 0, "next_obs") == [(1,), (2,), (1,)]
    finally:
        del gym.registry["Mine-v0"], sys.modules["my_tasks"]


def test_seeds_repeat_while_environments_and_episodes_differ():
    def starts(seed):
        with make_env("CartPole-v1", 3, seed=seed, env_kwargs={"max_episode_steps": 1}) as env:
            return [tuple(obs) for step in play(env, 3) for obs in step["obs"]]

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 18


def test_wrappers_apply_inner_first_and_to_the_last_observation():
    wrappers = [
        lambda env: gym.wrappers.TransformObservation(env, lambda obs: obs * 10, None),
        "FrameStackObservation(stack_size=3)",
        "FlattenObservation",
        "rlweave.envs:SelectObservation([0, 2])",
    ]
    with make_env(Counter, wrappers=wrappers) as env:
        assert env.observation_space.shape == (2,)
        assert real(play(env, 4), 0, "obs", "next_obs")[2:] == [
            ([0, 20], [10, 30]),
            ([0, 0], [0, 10]),
        ]


def test_atari_gives_stacks_of_four_grey_frames():
    with make_env("ALE/Pong-v5") as env:
        assert env.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        step = play(env, 30, ["episode_frame_number"])[-2:]
    obs, following = step[1]["obs"], step[1]["next_obs"]
    assert (obs.shape, obs.dtype) == ((1, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(obs[0, 1:], following[0, :3])
    assert (obs != following).any()
    assert np.diff([x["info"]["episode_frame_number"][0] for x in step]) == 4


def test_atari_with_an_obs_type_is_left_as_it_is():
    with make_env("ALE/Pong-v5", env_kwargs={"obs_type": "ram"}) as env:
        assert env.obs.shape == (1, 128)


@pytest.mark.parametrize("channels_first", [False, True])
def test_catch_passes_gymnasiums_checker(channels_first):
    env = gym.make("rlweave/Catch-v0", channels_first=channels_first, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.reset(seed=0)[0].shape == ((3, 24, 24) if channels_first else (24, 24, 3))


def test_catch_is_always_won_by_following_the_ball():
    with make_env("rlweave/Catch-v0", 32) as env:
        for _ in range(7):
            ball, paddle = (env.obs[..., colour].max(1).argmax(1) for colour in (0, 1))
            step = env.step(np.sign(ball - paddle) + 1)
    assert step.returns.tolist() == [1] * 32


def differing():
    sizes = iter([2, 3])

    def factory():
        env = Counter()
        env.action_space = gym.spaces.Discrete(next(sizes))
        return env

    return factory


ONE, LOCK = Counter(), threading.Lock()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v9", {}, "unknown environment 'CartPole-v9'; did you mean 'CartPole-v"),
        ("zzzzzz", {}, "module:Id"),
        ("no_such_module:A-v0", {}, "cannot import 'no_such_module'"),
        (ONE, {}, "a function that builds one"),
        (lambda: ONE, {"num_envs": 2}, "one environment twice"),
        (lambda: 3, {}, "not a gymnasium.Env"),
        (differing(), {"num_envs": 2}, "differ in their spaces"),
        (Counter, {"num_envs": 0}, "num_envs"),
        (Counter, {"seed": -1}, "seed"),
        (Counter, {"timeout": 0}, "timeout"),
        (Counter, {"replay_limit": 0}, "replay_limit"),
        (Counter, {"vector": "fast"}, "vector"),
        (Counter, {"workers": 2}, "2 workers cannot share 1"),
        (Counter, {"restart": True}, "set workers"),
        (Counter, {"vector": "native"}, "needs an environment's id"),
        (lambda: LOCK, {"workers": 1}, "cannot be sent to a worker"),
        ("Pendulum-v1", {"vector": "native"}, "no native vector version"),
        ("CartPole-v1", {"vector": "native", "workers": 1}, "leave workers at 0"),
        (SyncVectorEnv([Counter]), {"num_envs": 2}, "already built"),
        (SyncVectorEnv([Counter]), {"env_kwargs": {"a": 1}}, "already built"),
        (Counter, {"wrappers": ["TimeLimt(3)"]}, "did you mean 'TimeLimit'"),
        (Counter, {"wrappers": ["TimeLimit(3"]}, "cannot read the wrapper"),
        (Counter, {"wrappers": ["TimeLimit(len('abc'))"]}, "Python literals"),
        (Counter, {"wrappers": ["no_such_module:A"]}, "cannot import the wrapper"),
        (Counter, {"wrappers": [3]}, "a wrapper is"),
    ],
)
def test_bad_input_names_the_cause(env, options, message):
    with pytest.raises(ConfigError, match=message):
        make_env(env, **options)


@pytest.mark.parametrize("vector", ["separate", "native"])
def test_a_wrong_keyword_is_named(vector):
    with pytest.raises(EnvError, match=r"could not be built.*gravty"):
        make_env("CartPole-v1", env_kwargs={"gravty": 1}, vector=vector)


@pytest.mark.parametrize(
    ("module", "extra", "env", "vector"),
    [
        ("ale_py", "atari", "ALE/Pong-v5", "separate"),
        ("cv2", "atari", "ALE/Pong-v5", "separate"),
        ("mujoco", "mujoco", "HalfCheetah-v5", "separate"),
        ("Box2D", "box2d", "LunarLander-v3", "separate"),
        ("envpool", "envpool", "CartPole-v1", "envpool"),
    ],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, module, extra, env, vector):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf'pip install "rlweave\[{extra}\]"'):
        make_env(env, vector=vector)
