import json

import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.recipes.ppo_rnd import build
from tests.policies.cases import differing
from tests.runs import assert_same_run, logged, tiny_config, train

ENV = "MountainCar-v0"
SHORT = {"max_env_steps": 78, "eval_env_steps": 70, "env_kwargs": {"max_episode_steps": 10}}


def test_the_bonus_is_all_that_sets_it_apart_from_ppo(tmp_path):
    plain = train(tiny_config("ppo", ENV, **SHORT), tmp_path / "plain")
    off = train(tiny_config("ppo-rnd", ENV, **SHORT, bonus_weight=0.0), tmp_path / "off")
    on = train(tiny_config("ppo-rnd", ENV, **SHORT), tmp_path / "on")
    assert not differing(load_policy(plain).weights(), load_policy(off).weights())
    assert differing(load_policy(plain).weights(), load_policy(on).weights())
    row = logged(on)[-1]
    assert row["episode/return_mean"] == row["eval/return_mean"] == -10
    assert row["train_iter"] == logged(plain)[-1]["train_iter"]
    assert min(row["curiosity/bonus"], row["rnd/loss"]) > 0


def test_the_bonus_fades_and_the_predictor_makes_its_own_passes(tmp_path):
    config = tiny_config("ppo-rnd", ENV, bonus_env_steps=52, rnd_epochs=3, normalize_rewards=False)
    with build(config, tmp_path) as task:
        assert (task.run(max_iterations=1).trajectories.reward != -1).all()
        assert (task.run(max_iterations=2).trajectories.reward == -1).all()
        assert task.objects["curiosity"].progress.updates == 2 * 3 * 2  # 26 rows, 16 at a time


def test_it_resumes_exactly_inside_an_episode(tmp_path):
    whole = train(tiny_config("ppo-rnd", ENV, **SHORT), tmp_path / "whole")
    parts = train(tiny_config("ppo-rnd", ENV, **SHORT | {"max_env_steps": 26}), tmp_path / "parts")
    assert main(["resume", str(parts), "--max-env-steps", "78"]) == 0
    assert_same_run(whole, parts)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "least"), [("lake-12", 1), (ENV, -150)])
def test_a_preset_finds_its_goal(tmp_path, capsys, preset, least):
    assert main(["train", "ppo-rnd", "--preset", preset, "--run-dir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= least
