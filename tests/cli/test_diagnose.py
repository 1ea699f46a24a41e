"""Each finding, on a run that really has that fault."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rlweave import OnlineRLContext, Task, every, when
from rlweave.envs import make_env
from rlweave.middleware import (
    collector,
    epochs,
    evaluator,
    gae_estimator,
    logger,
    train_schedule,
    trainer,
)
from rlweave.policies import PPOPolicy
from rlweave.runs import diagnose
from tests.cli.conftest import TINY_PPO


class Cue(gym.Env):
    """It shows -1 or 1, and by default pays for the action that says which."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, pays="answer", is_box=False):
        self.pays, self.action_space = pays, Box(-1, 1, (1,)) if is_box else Discrete(2)

    def show(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        return np.float32([self.cue])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        answer = float(action[0]) if np.ndim(action) else 2.0 * action - 1
        reward = {
            "answer": answer * self.cue + 2 * self.cue,
            "nothing": 0.0,
            "noise": self.np_random.normal(),
            "more": answer + self.cue,
        }[self.pays]
        return self.show(), reward, False, False, {}


gym.register("Cue-v0", Cue, max_episode_steps=8)
gym.register("EndlessCue-v0", Cue)
SMALL = "--max-env-steps 2560 --log-env-steps 128 --eval-env-steps 512 --policy.hidden-sizes 16"
PPO = f"ppo {SMALL} --collect-steps 16 --epochs 4 --policy.gamma 0.5 --policy.learning-rate 0.01"
DQN = f"dqn {SMALL} --num-envs 4 --collect-steps 4 --random-steps 64 --policy.gamma 0.5"
SAC = f"sac {SMALL} --num-envs 8 --collect-steps 2 --updates 2 --random-steps 64 --batch-size 32"
SAC += " --policy.learning-rate 0.01 --policy.gamma 0.5"


def found(cli, line, env="Cue-v0"):
    """By name. `train` ends with the same list as `diagnose` gives."""
    said = cli("train", *line.split(), "--env", f"{__name__}:{env}", "--run-dir", "run").out
    findings = {x["name"]: x for x in json.loads(cli("diagnose", "run", "--json").out)}
    assert said.endswith(cli("diagnose", "run").out) == bool(findings)
    return findings


@pytest.mark.parametrize(
    "line", [PPO, f"{PPO} --env-kwargs is_box=true", DQN, f"{SAC} --env-kwargs is_box=true"]
)
def test_a_healthy_run_gets_nothing(cli, line):
    assert found(cli, line) == {}
    assert "nothing looks wrong" in cli("diagnose", "run").out


def test_no_gain(cli):
    findings = found(cli, PPO.replace("0.01", "1e-7"))
    assert "2,560 steps" in findings["no-gain"]["seen"]
    assert findings["no-gain"]["seen"].endswith("no gain beyond noise.")
    assert findings["no-gain"]["advice"] == "a higher --policy.learning-rate"


def test_a_reward_that_never_varies(cli):
    findings = found(cli, f"{DQN} --env-kwargs pays=nothing")
    assert list(findings) == ["constant-reward", "no-gain"]
    assert "--epsilon-env-steps" in findings["no-gain"]["advice"]


def test_episodes_that_never_end(cli):
    findings = found(cli, f"{PPO} --eval-env-steps None", "EndlessCue-v0")
    assert (
        findings["endless-episodes"]["seen"] == "No episode ended in the last 2,560 of 2,560 steps."
    )


def test_a_critic_that_explains_nothing(cli):
    assert "blind-critic" in found(cli, f"{PPO} --env-kwargs pays=noise")


def test_raw_units_are_named_as_the_cause_where_they_may_be(cli):
    line = f"{PPO} --env-kwargs pays=noise --policy.no-normalize-values"
    assert found(cli, line)["blind-critic"]["advice"].startswith(
        "training anew with --policy.normalize-values;"
    )


def test_values_beyond_any_possible_return(cli):
    wild = "--policy.learning-rate 1 --policy.gamma 0.99 --policy.optimizer rmsprop --n-step 1"
    findings = found(cli, f"{DQN} {wild} --decay-to 1 --policy.target-period 1 --policy.no-double")
    assert "from -300 to 300" in findings["impossible-values"]["seen"]


def test_entropy_that_is_gone_too_soon(cli):
    findings = found(cli, PPO.replace("0.01", "3"))
    assert "lost-entropy" in findings
    assert not any("higher --policy.learning-rate" in x["advice"] for x in findings.values())


@pytest.mark.parametrize(
    "line",
    [
        PPO.replace("0.01", "0.05"),
        f"{SAC} --policy.no-learn-temperature --policy.temperature 0",
    ],
)
def test_actions_stuck_at_a_bound(cli, line):
    findings = found(cli, f"{line} --env-kwargs pays=more is_box=true")
    assert "element 0 is at its upper bound" in findings["stuck-actions"]["seen"]


@pytest.mark.parametrize("is_evaluated", [True, False])
def test_a_collapse_after_a_peak_in_a_pipeline_of_ones_own(tmp_path, is_evaluated):
    env, judge = (make_env(f"{__name__}:Cue-v0", 8, seed=seed) for seed in (0, 1))
    policy = PPOPolicy(env.observation_space, env.action_space, hidden_sizes=(16,), gamma=0.5)
    evaluate = every(evaluator(policy, judge, episodes=200), env_steps=512)
    with Task(OnlineRLContext()) as task:
        task.use(collector(policy, env, steps=16), gae_estimator(policy))
        task.use(train_schedule(learning_rate=lambda ctx: 0.01 if ctx.env_step < 3000 else 100.0))
        task.use(epochs(trainer(policy), times=4, batch_size=128))
        task.use(when(lambda ctx: is_evaluated, evaluate), logger(tmp_path, env_steps=128))
        task.run(max_env_steps=5120)
    (finding,) = (each for each in diagnose(tmp_path) if each.name == "collapse")
    assert ("--best" in finding.advice) == is_evaluated


def test_a_short_run_is_not_judged_and_a_wrong_folder_is_named(cli):
    cli("train", *TINY_PPO, "--run-dir", "run")
    assert "too short to judge" in cli("diagnose", "run").err
    assert "such as run" in cli("diagnose", ".", code=2).err
    assert cli("diagnose", "run", "--json").out == "[]\n"
    assert "no metrics.jsonl in nowhere" in cli("diagnose", "nowhere", code=2).err


def test_the_overview_has_a_panel_for_each_thing_that_the_run_logs(cli, trained):
    cli("plot", trained, "--overview", "--output", "page.svg")
    text = Path("page.svg").read_text()
    for title in ("return", "losses", "entropy", "KL divergence", "values", "speed"):
        assert f"<!-- {title} -->" in text
    assert "<!-- exploration -->" not in text
    assert "one run" in cli("plot", trained, "--overview", "--metric", "train/loss", code=2).err
