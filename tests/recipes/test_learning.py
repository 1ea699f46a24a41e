"""The presets learn, from the command line. docs/results.md has their scores."""

import json

import pytest

from rlweave.cli import main
from tests.runs import logged


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "episodes", "least"),
    [
        ("ppo --preset cartpole-256 --no-compile", 50, 490),
        slow("pg --env CartPole-v1", 50, 450),
        slow("ppo --env CartPole-v1", 50, 490),
        slow("ppo --env CartPole-v1 --compile", 50, 490),
        slow("dqn --env CartPole-v1", 50, 475),
        slow("pqn --env CartPole-v1 --seed 2", 50, 490),
        slow("sac --env Pendulum-v1", 50, -180),
        slow("sac --env Pendulum-v1 --compile", 50, -180),
        slow("td3 --env Pendulum-v1", 50, -180),
        slow("dqn --env FrozenLake-v1", 1000, 0.6),
        slow("dqn --env Blackjack-v1", 5000, -0.1),
        slow("ppo --env Taxi-v4", 200, 5),
        slow("ppo --preset cartpole-memory", 50, 400),
        slow("sac --preset pendulum-memory", 50, -250),
        slow("ppo --env pettingzoo/pettingzoo.classic.tictactoe_v3", 200, 0.8),
        slow("ppo --env rlweave/Catch-v0", 200, 0.9),
        slow("dqn --env rlweave/Catch-v0", 200, 0.9),
    ],
)
def test_a_preset_learns(tmp_path, capsys, command, episodes, least):
    assert main(["train", *command.split(), "--run-dir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", str(episodes), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= least


@pytest.mark.parametrize(
    "command", ["ppo --num-envs 2 --collect-steps 16 --batch-size 16", "dqn --random-steps 32"]
)
def test_the_atari_presets_run(tmp_path, command):
    rest = "--env ALE/Pong-v5 --no-compile --max-train-iters 4 --eval-env-steps none"
    assert main(["train", *command.split(), *rest.split(), "--run-dir", str(tmp_path)]) == 0
    assert logged(tmp_path)[-1]["train/grad_norm"] > 0
