"""The settings `info_keys` and `curriculum`, in every recipe."""

import runpy

import gymnasium as gym
import pytest
from pettingzoo.utils import BaseParallelWrapper

from rlweave import OnlineRLContext, Task
from rlweave.cli import main
from rlweave.framework import ConfigError
from rlweave.middleware import collector
from rlweave.recipes import RECIPES, saving
from rlweave.runs.forks.script import script
from tests.envs.windy import WINDY
from tests.middleware.test_info import Still
from tests.runs import ONLINE, assert_same_run, logged, tiny_config, train


class Gauge(gym.Wrapper):
    level = 0.0

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"gauge": {"level": self.level}}


class WorldGauge(BaseParallelWrapper):
    level = 0.0

    def step(self, actions):
        *outcome, infos = self.env.step(actions)
        return *outcome, {agent: {"gauge": {"level": self.level}} for agent in infos}


@pytest.mark.parametrize("recipe", ONLINE)
def test_every_recipe_follows_a_curriculum_and_logs_info(recipe, tmp_path):
    config = tiny_config(recipe, info_keys=["gauge.level"], curriculum={"level": [3, 4]})
    gauge = "WorldGauge" if config.env.startswith("pettingzoo/") else "Gauge"
    wrappers = [*config.wrappers, f"{__name__}:{gauge}"]
    config = config.merged({"curriculum_env_steps": 1, "wrappers": wrappers, "log_env_steps": 1})
    with RECIPES[recipe].build(config, tmp_path) as task:
        task.run(max_env_steps=task.run(max_env_steps=1).env_step + 1)
    levels = [row["info/gauge.level"] for row in logged(tmp_path) if "info/gauge.level" in row]
    assert levels == [3, 4]


@pytest.mark.parametrize(
    ("flags", "winds"),
    [
        ("--curriculum-env-steps 40", [1, 2, 3, 5.5, 8, 8]),
        ("--curriculum-env-steps 40 --curriculum-stepwise", [1, 1, 3, 3, 8, 8]),
        ("--curriculum-score 5 --curriculum-episodes 4", [1, 1, 3, 3, 8, 8]),
    ],
)
def test_the_flags(flags, winds, tmp_path):
    sizes = "--num-envs 1 --collect-steps 10 --epochs 1 --log-env-steps 10 --max-env-steps 60"
    line = f"train ppo --env {WINDY} {sizes} --eval-env-steps 60 --curriculum wind=[1,3,8] {flags}"
    assert main([*line.split(), "--info-keys", "result.steps", "--run-dir", str(tmp_path)]) == 0
    rows = logged(tmp_path)
    assert [row["curriculum/wind"] for row in rows] == winds
    assert [row["episode/return_mean"] / 5 for row in rows] == winds
    assert (rows[-1]["eval/return_mean"], rows[-1]["final_info/result.steps"]) == (5, 5)


@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
@pytest.mark.parametrize("pace", [{"curriculum_env_steps": 200}, {"curriculum_score": -1e9}])
def test_a_run_resumes_exactly(pace, tmp_path):
    changes = {"curriculum": {"g": [2, 5, 10]}, "curriculum_episodes": 3, **pace}
    config = tiny_config("sac", "Pendulum-v1", env_kwargs={"max_episode_steps": 20}, **changes)
    whole = train(config.merged({"max_env_steps": 260}), tmp_path / "whole")
    halves = train(config.merged({"max_env_steps": 130}), tmp_path / "halves")
    assert main(["resume", str(halves), "--max-env-steps", "260"]) == 0
    assert_same_run(whole, halves)
    assert logged(whole)[-1]["curriculum/g"] == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--curriculum wnid=[1,2] --curriculum-env-steps 9", "did you mean 'wind'"),
        ("--curriculum close=[1,2] --curriculum-env-steps 9", "close is a method"),
        ("--curriculum wind=2 --curriculum-env-steps 9", "two numbers or more"),
        ("--curriculum wind=[1,2]", "one of curriculum_env_steps and curriculum_score"),
        ("--curriculum wind=[1,2] start=[1,2,3] --curriculum-score 1", "one number for each level"),
        ("--curriculum-score 9", "has no parameter"),
    ],
)
def test_a_wrong_curriculum_is_refused_before_the_run(flags, message, tmp_path, capsys):
    assert main(f"train ppo --env {WINDY} --run-dir {tmp_path / 'run'} {flags}".split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", [{"info_keys": ["terms"]}, {"curriculum": {"wind": [1, 2]}}])
def test_a_recipe_that_would_ignore_a_setting_says_so(setting, tmp_path):
    config = tiny_config("ppo", WINDY, **setting)
    steps = collector(Still(), config.make_env(), steps=1), *saving(config, tmp_path)
    with pytest.raises(ConfigError, match=r"this recipe ignores.*collecting\(config"):
        Task(OnlineRLContext()).use(*steps).run(max_iterations=1)


def test_a_generated_script_follows_them_too(tmp_path):
    settings = {"curriculum": {"wind": [2, 4]}, "curriculum_env_steps": 1, "info_keys": ["result"]}
    config = tiny_config("ppo", WINDY, max_env_steps=52, **settings)
    (file := tmp_path / "train.py").write_text(script(config, tmp_path / "run"), encoding="utf-8")
    runpy.run_path(str(file), run_name="__main__")
    rows = logged(tmp_path / "run")
    assert [(row["curriculum/wind"], row["info/result.steps"]) for row in rows] == [(2, 5), (4, 5)]
