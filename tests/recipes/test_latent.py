"""`td3-vae` and `hyar`. Their presets' scores are in docs/recipes."""

import json
from collections import Counter

import gymnasium as gym
import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.policies import TD3Policy
from rlweave.recipes import RECIPES
from tests.runs import assert_same_run, differences, logged, tiny_config, train

BOTH = ["td3-vae", "hyar"]


def built(name, folder, **changes):
    return RECIPES[name].build(tiny_config(name, **changes), folder)


@pytest.mark.parametrize(("name", "stages"), [("td3-vae", 4), ("hyar", 5)])
def test_a_run_stopped_after_every_iteration_is_the_run_left_alone(tmp_path, name, stages):
    with built(name, tmp_path / "whole") as task:
        task.run(max_iterations=14)
    stops = Counter()
    for limit in range(1, 15):
        with built(name, tmp_path / "parts") as task:
            task.resume(tmp_path / "parts", missing_ok=True).run(max_iterations=limit)
            stops[task.objects["phases"].index] += 1
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    # The third phase, the first bounds, is one iteration. Each other has a stop inside it.
    assert [stops[k] > 1 for k in range(stages)] == [k != 2 for k in range(stages)]


def test_td3_vae_takes_its_turns_in_order(tmp_path):
    with built("td3-vae", tmp_path) as task:
        policy, counts, bounds = task.objects["policy"], [], []
        for limit in range(1, 12):
            ctx = task.run(max_iterations=limit)
            counts.append((ctx.env_step, policy.progress.updates, ctx.train_iter))
            bounds.append(policy.low[0].item())
    assert type(policy.inner) is TD3Policy
    assert counts == [
        *[(26, 0, 0), (52, 0, 0), (78, 0, 0)],
        *[(78, 2, 0), (78, 4, 0), (78, 6, 0), (78, 6, 0)],
        *[(104, 8, 3), (130, 8, 6), (156, 10, 9), (182, 10, 12)],
    ]
    assert [k for k in range(1, 11) if bounds[k] != bounds[k - 1]] == [6, 7, 9]


def test_half_of_a_vae_batch_is_newer_than_its_last_turn(tmp_path):
    with built("td3-vae", tmp_path) as task:
        task.run(max_iterations=12)
        policy, batches = task.objects["policy"], []
        policy.learn, since = batches.append, task.ctx.train_iter
        task.run(max_iterations=14)
    assert len(batches) == 2
    for batch in batches:
        assert (batch.train_iter[8:] >= since).all()
        assert (batch.train_iter[:8] < since).any()


def test_hyars_noise_falls_after_the_random_steps_and_its_vae_waits(tmp_path):
    with built("hyar", tmp_path, log_env_steps=1, vae_pause_episodes=6) as task:
        task.run(max_env_steps=500)
    rows = [row for row in logged(tmp_path) if "schedule/exploration_noise" in row]
    for row in rows:
        share = min(max(row["env_step"] - 26 - 60, 0) / 400, 1)
        assert row["schedule/exploration_noise"] == pytest.approx(1 - 0.9 * share)
    first = next(row for row in rows if "vae/loss" in row)
    assert first["env_episode"] >= rows[2]["env_episode"] + 6


@pytest.mark.parametrize("name", BOTH)
def test_a_falling_rate_is_td3s_alone(tmp_path, name):
    with built(name, tmp_path, decay_env_steps=100) as task:
        task.run(max_env_steps=300)
    policy = task.objects["policy"]
    assert policy.inner.actor_optimizer.rate.number == pytest.approx(5e-4)
    assert policy.optimizer.rate.number == 1e-4


class DictActions(gym.wrappers.TransformAction):
    def __init__(self, env):
        choice, parameters = env.action_space
        space = gym.spaces.Dict(kind=gym.spaces.Discrete(choice.n, start=5), amounts=parameters)
        super().__init__(env, lambda a: (a["kind"] - 5, a["amounts"]), space)


@pytest.mark.parametrize(
    ("name", "env", "changes"),
    [
        ("td3-vae", None, {"prioritized": False, "n_step": 1}),
        ("hyar", None, {"prioritized": False, "n_step": 1}),
        ("hyar", "rlweave/Moving-v0", {"wrappers": [f"{__name__}:DictActions"]}),
    ],
)
def test_a_run_loads_and_is_scored(tmp_path, capsys, name, env, changes):
    folder = train(tiny_config(name, env, max_env_steps=200, **changes), tmp_path / "run")
    with built(name, folder, env=env, **changes).resume(folder) as task:
        assert not differences(load_policy(folder).weights(), task.objects["policy"].weights())
    capsys.readouterr()
    assert main(["eval", str(folder), "--episodes", "2", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert len(scores["returns"]) == 2
    assert (scores.get("success_rate") is not None) == (name == "hyar")


@pytest.mark.parametrize("name", BOTH)
def test_actions_without_parameters_are_refused(tmp_path, capsys, name):
    assert main(["train", name, "--env", "CartPole-v1", "--run-dir", str(tmp_path / "run")]) == 2
    assert "need Box parameters" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "key", "least"),
    [
        ("td3-vae --env Pendulum-v1", "mean_return", -200),
        ("hyar --env rlweave/HardMove-v0", "success_rate", 0.9),
    ],
)
def test_a_preset_learns(tmp_path, capsys, command, key, least):
    assert main(["train", *command.split(), "--run-dir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "200", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[key] >= least
