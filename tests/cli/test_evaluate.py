import json
import os
import statistics
import sys
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from rlweave import OnlineRLContext, Task
from rlweave.envs import make_env
from rlweave.framework.files import write_file
from rlweave.middleware import checkpointer, collector
from rlweave.policies import DQNPolicy, PPOPolicy
from rlweave.runs.video import _following
from tests.cli.conftest import TINY_PPO


class Lamp(gym.Env):
    """Brightens by 20 a step, for 3 to 9 steps. The reward is the action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 10, (1,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, render_mode=None, masked=False, fault=None):
        self.render_mode, self.masked, self.fault = render_mode, masked, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(3, 10)
        return self.observe()

    def step(self, action):
        self.t += 1
        obs, info = self.observe()
        return obs, float(action), bool(self.t == self.length), False, info

    def observe(self):
        info = {"action_mask": np.array([0, 0, 1], np.int8)} if self.masked else {}
        return np.array([self.t], np.float32), info

    def render(self):
        if self.fault == "blank":
            return None
        width = 33 + self.t * (self.fault == "grows")
        return np.full((21, width, 3), 20 * self.t, np.uint8)


class Blind(Lamp):
    metadata = {"render_modes": []}  # noqa: RUF012


@pytest.fixture(autouse=True)
def lamps(monkeypatch):
    for kind in (Lamp, Blind):
        spec = EnvSpec(f"{kind.__name__}-v0", kind, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)


def scores(cli, *words):
    return json.loads(cli("eval", *words, "--json").out)


def film(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    about = next(reader)
    return about, [np.frombuffer(frame, np.uint8) for frame in reader]


def always(action, name="latest"):
    """Save, under run/, a policy that only takes this action."""
    policy = DQNPolicy(Lamp.observation_space, Lamp.action_space, hidden_sizes=())
    policy.critic[1][0].bias.data[action] = 1e3
    write_file(Path(f"run/policies/{name}.pt"), "policy", policy.snapshot())


def test_json_is_one_object(cli, trained):
    result = scores(cli, trained, "--episodes", 13)
    assert len(result["returns"]) == 13
    assert result["returns"] == result["lengths"]  # CartPole pays 1 a step
    assert result["mean_return"] == pytest.approx(statistics.mean(result["returns"]))
    assert result["std_return"] == pytest.approx(statistics.pstdev(result["returns"]))
    assert f"mean return {result['mean_return']:.2f}" in cli("eval", trained, "--episodes", 13).out


def test_the_seed_chooses_the_episodes(cli):
    always(1)
    first, again, other = (scores(cli, "run", "--env", "Lamp-v0", "--seed", n) for n in (4, 4, 5))
    assert first == again != other


def test_best_takes_the_best_policy(cli):
    always(0)
    assert "no evaluation chose one" in cli("eval", "run", "--env", "Lamp-v0", "--best", code=1).err
    always(2, "best")
    assert scores(cli, "run", "--env", "Lamp-v0")["mean_return"] == 0
    best = scores(cli, "run", "--env", "Lamp-v0", "--best")
    assert best["returns"] == [2 * length for length in best["lengths"]]


def test_a_hand_built_run_needs_its_environment(cli):
    wrapper = "FrameStackObservation(2)"
    env = make_env("CartPole-v1", wrappers=[wrapper])
    policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(16,))
    with Task(OnlineRLContext()).use(collector(policy, env, steps=4), checkpointer("run")) as task:
        task.run(max_iterations=1)
    assert "add --env" in cli("eval", "run", code=2).err
    assert "--wrappers" in cli("eval", "run", "--env", "CartPole-v1", code=2).err
    flags = "--wrappers", wrapper, "--env-kwargs", "max_episode_steps=4", "--episodes", 2
    assert scores(cli, "run", "--env", "CartPole-v1", *flags)["returns"] == [4, 4]


def test_bad_input(cli, trained):
    assert "there is no policy in nowhere" in cli("eval", "nowhere", code=1).err
    assert "episodes must be at least 1" in cli("eval", trained, "--episodes", 0, code=2).err
    assert ".mp4 or .gif" in cli("eval", trained, "--video", "a.avi", code=2).err


@pytest.mark.parametrize("name", ["-a b:c%d.mp4", "new/a.GIF"])
def test_the_video_is_the_first_scored_episode(cli, name):
    always(1)
    flags = "run", "--env", "Lamp-v0", "--episodes", 12
    result = scores(cli, *flags, f"--video={name}")
    assert result == scores(cli, *flags)
    about, frames = film(Path(name).rename(f"film{Path(name).suffix}"))
    assert about["fps"] == 10
    brightness = [np.median(frame) for frame in frames]
    assert brightness == pytest.approx([20 * t for t in range(result["lengths"][0] + 1)], abs=3)


def test_filming_a_recurrent_masked_policy(cli):
    flags = "--env", "Lamp-v0", "--env-kwargs", "masked=true", "--policy.lstm-size", 4
    cli("train", *TINY_PPO, *flags, "--run-dir", "run")
    result = scores(cli, "run", "--video", "a.mp4", "--sample")
    assert result["returns"] == [2 * length for length in result["lengths"]]
    assert len(film("a.mp4")[1]) == result["lengths"][0] + 1


@pytest.mark.parametrize(
    ("vector", "which"), [("separate", "the first episode"), ("native", "not scored")]
)
def test_filming_cartpole_needs_no_display(cli, vector, which):
    cli("train", *TINY_PPO, "--vector", vector, "--run-dir", "run")
    flags = "run", "--episodes", 2, "--env-kwargs", "max_episode_steps=5"
    result = cli("eval", *flags, "--json", "--video", "a.mp4")
    assert json.loads(result.out)["returns"] == [5, 5]
    (message,) = result.err.splitlines()
    assert which in message
    about, frames = film("a.mp4")
    assert (about["size"], about["fps"], len(frames)) == ((600, 400), 50, 6)
    assert frames[0].min() < 30 < 225 < frames[0].mean()  # a black cart on white


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Blind-v0", "Blind-v0 cannot be filmed: 'rgb_array' is not in"),
        ("--env Lamp-v0 --env-kwargs fault=blank", "render() gave None"),
        ("--env Lamp-v0 --env-kwargs fault=grows", "keep to one size"),
        ("--env Lamp-v0 --env-kwargs nope=1", "check --env-kwargs"),
        ("--env CartPole-v1", "the policy's observation space"),
    ],
)
def test_a_failed_video_leaves_the_old_one(cli, flags, message):
    always(1)
    Path("a.mp4").write_text("old")
    assert message in cli("eval", "run", *flags.split(), "--video", "a.mp4", code=2).err
    assert sorted(os.listdir()) == ["a.mp4", "run"]
    assert Path("a.mp4").read_text() == "old"


def test_video_without_the_extra(cli, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert 'pip install "rlweave[video]"' in cli("eval", trained, "--video", "a.mp4", code=1).err


def test_a_film_follows_a_mujoco_robot_and_then_leaves_its_camera_as_it_was():
    with gym.make("HalfCheetah-v5") as env:
        robot = env.unwrapped
        with _following(robot):
            assert robot.model.camera(robot.mujoco_renderer.camera_id).name == "track"
        assert robot.mujoco_renderer.camera_id == -1
