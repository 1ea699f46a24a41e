"""`trex`, `trex-sac` and `bc`, end to end."""

import json
import runpy
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rlweave import load_policy
from rlweave.cli import main
from rlweave.data import load_demonstrations, save_demonstrations
from rlweave.data.demonstrations import Demonstrations
from rlweave.framework import CheckpointError, ConfigError
from rlweave.framework.checkpoints import list_checkpoints, read_last_checkpoint
from rlweave.policies.algorithms.reward_ensemble import load_reward
from rlweave.recipes import RECIPES, load_config
from rlweave.runs.forks.script import script
from tests.runs import assert_same_run, differences, logged, tiny_config, train, train_arguments

SHORT = {"env_kwargs": {"max_episode_steps": 30}}


def small(recipe, **changes):
    limit = {} if recipe == "bc" else {"max_env_steps": 260}
    return tiny_config(recipe, **SHORT | limit | changes)


def noisy(env):
    rng = np.random.default_rng(1)
    return gym.wrappers.TransformReward(env, lambda reward: rng.normal(0, 100))


def rewritten(config, folder, change, ranks=None):
    """The config with a changed copy of its dataset."""
    shown = load_demonstrations(config.dataset)
    episodes = [episode | change(k, episode) for k, episode in enumerate(shown.episodes)]
    spaces, ranks = (shown.observation_space, shown.action_space), ranks or shown.ranks
    save_demonstrations(Demonstrations(*spaces, episodes, ranks=ranks), folder, overwrite=True)
    return config.merged({"dataset": str(folder)})


@pytest.mark.parametrize("recipe", ["trex", "trex-sac"])
def test_the_weights_follow_the_ranking_and_never_the_true_reward(tmp_path, recipe):
    config, rng = small(recipe, reward_clip=5), np.random.default_rng(0)
    noise = rewritten(config, tmp_path / "a", lambda k, e: {"reward": rng.normal(size=12)})
    configs = {
        "true": config,
        "noise": noise.merged({"wrappers": [f"{__name__}:noisy"]}),
        "reversed": rewritten(config, tmp_path / "b", lambda k, e: {}, range(8, 0, -1)),
    }
    runs = [train(each, tmp_path / name, "--trust-code") for name, each in configs.items()]
    true, noise, backwards = (load_policy(run).weights() for run in runs)
    assert differences(true, noise) == []
    assert differences(true, backwards)
    for name in ("episode/return_mean", "eval/return_mean", "reward/rank_correlation"):
        seen = [[row[name] for row in logged(run) if name in row] for run in runs[:2]]
        assert seen[0] != seen[1]  # so the noise was there
    with pytest.raises(CheckpointError, match="no best policy"):
        load_policy(runs[0], best=True)
    for goal in ("stop_value", "stop_success"):
        with pytest.raises(ConfigError, match="choose the final policy"):
            config.merged({goal: 1})


def test_held_out_episodes_are_scored_and_not_learned_from(tmp_path):
    def moved(k, episode):  # of eight, the third and the seventh are held out
        return {name: -episode[name] for name in ("obs", "next_obs")} if k in (2, 6) else {}

    configs = [small("trex", max_env_steps=1)]
    configs.append(rewritten(configs[0], tmp_path / "moved", moved))
    runs = [train(config, tmp_path / f"run{k}") for k, config in enumerate(configs)]
    assert differences(*(load_reward(run).state_dict() for run in runs)) == []
    first, second = ([row.get("reward/pair_accuracy") for row in logged(run)[:7]] for run in runs)
    assert None not in first
    assert first != second


def test_the_saved_reward_is_the_frozen_one_that_the_policy_learns_from(tmp_path):
    with RECIPES["trex-sac"].build(small("trex-sac", n_step=1), tmp_path) as task:
        task.run(max_iterations=6)
        assert not (tmp_path / "reward.pt").exists()
        assert task.run(max_env_steps=100).train_iter == 6  # the policy's own updates
    inner, stored = task.objects["reward_task"].ctx, task.objects["buffer"][:]
    assert (type(inner).__name__, inner.train_iter) == ("OfflineRLContext", 13)
    again = load_reward(tmp_path)(stored.obs, stored.action, stored.next_obs)
    np.testing.assert_allclose(stored.reward, again, atol=1e-5)


def test_whole_episodes_keep_the_zero_that_they_learn(tmp_path):
    for whole in (False, True):
        run = train(small("trex", max_env_steps=1, whole_episodes=whole), tmp_path / str(whole))
        assert load_reward(run).mean.any() != whole


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"compile": True}, marks=pytest.mark.slow)],
    ids=["eager", "compiled"],
)
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_it_resumes_exactly_from_every_stage(tmp_path, changes):
    config = small("trex", **changes)
    whole, parts = train(config, tmp_path / "whole"), tmp_path / "parts"
    for iterations in (2, 6, 7, 8, None):  # the reward takes seven
        with RECIPES["trex"].build(config, parts).resume(parts, missing_ok=True) as task:
            task.run(max_env_steps=config.max_env_steps, max_iterations=iterations)
    assert_same_run(whole, parts)
    assert differences(*(load_reward(run).state_dict() for run in (whole, parts))) == []


def test_a_crash_while_the_reward_trains_goes_on_from_a_checkpoint(tmp_path):
    config = small("trex", keep_checkpoints=9)
    whole = train(config, tmp_path / "whole")
    crashed = shutil.copytree(whole, tmp_path / "crashed")
    for path in (*list_checkpoints(crashed)[1:], crashed / "reward.pt"):
        path.unlink()
    assert read_last_checkpoint(crashed)["objects"]["reward_task"]["context"]["train_iter"] == 10
    assert main(["resume", str(crashed)]) == 0
    assert_same_run(whole, crashed)
    assert (crashed / "reward.pt").is_file()


def test_a_run_finds_its_dataset_from_anywhere_and_notices_a_change(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = rewritten(small("trex", max_env_steps=1), Path("set"), lambda k, e: {})
    run = train(config, tmp_path / "run")
    monkeypatch.chdir(run)
    assert main(["resume", "."]) == 0
    rewritten(load_config("config.toml"), tmp_path / "set", lambda k, e: {}, range(8, 0, -1))
    assert main(["resume", "."]) == 1
    assert "dataset was 'episodes with the checksum" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["trex", "bc"])
def test_a_bad_dataset_is_named_before_anything_is_overwritten(tmp_path, recipe, capsys):
    config = small(recipe)
    run = train(config, tmp_path / "run")
    before = sorted(run.rglob("*"))
    for changes, message in [
        ({"dataset": None}, "no dataset is given"),
        ({"dataset": str(tmp_path / "absent")}, "there is no Minari dataset at"),
        ({"env": "MountainCarContinuous-v0"}, "the dataset's observation space is"),
    ]:
        assert main([*train_arguments(config.merged(changes), run), "--overwrite"]) == 2
        assert message in capsys.readouterr().err
    assert sorted(run.rglob("*")) == before


def test_overwriting_deletes_a_recipes_own_files_and_keeps_a_dataset(tmp_path):
    run = train(small("trex", max_env_steps=1), tmp_path / "run")
    config = rewritten(small("bc"), run / "demos", lambda k, e: {})
    theirs = [run / "reward.pt", run / "designs.jsonl"]
    for path in theirs:
        path.touch()
    assert main([*train_arguments(config, run), "--overwrite"]) == 0
    assert not any(path.exists() for path in theirs)
    assert len(load_demonstrations(run / "demos")) == 8


@pytest.mark.parametrize(
    "changes",
    [{}, pytest.param({"compile": True}, marks=pytest.mark.slow)],
    ids=["eager", "compiled"],
)
@pytest.mark.filterwarnings("error::rlweave.framework.RlweaveWarning")
def test_bc_resumes_exactly_and_counts_in_updates(tmp_path, capsys, changes):
    whole = train(small("bc", **changes), tmp_path / "whole")
    halves = train(small("bc", max_train_iters=30, **changes), tmp_path / "halves")
    assert "30 updates; saved in" in capsys.readouterr().out.splitlines()[2]
    assert main(["resume", str(halves), "--max-env-steps", "60"]) == 2
    assert "give --max-train-iters" in capsys.readouterr().err
    assert main(["resume", str(halves), "--max-train-iters", "60"]) == 0
    assert_same_run(whole, halves)
    assert [row["train_iter"] for row in logged(whole) if "eval/return_mean" in row] == [27, 51]
    assert "env_steps" not in (whole / "config.toml").read_text()


@pytest.mark.slow
def test_bc_copies_the_best_episodes_and_its_script_does_the_same(tmp_path, capsys):
    def pushes(k, episode):
        return {"action": np.full((12, 1), 1.5 if k >= 6 else -1.5, np.float32)}

    config = small("bc", best_share=0.25, policy={"learning_rate": 0.02}, max_train_iters=150)
    config = rewritten(config, tmp_path / "set", pushes)
    run = train(config, tmp_path / "run")
    policy, shown = load_policy(run), load_demonstrations(config.dataset)
    actions = [policy.act(obs)[0] for obs in shown.episodes[7]["obs"]]
    assert actions == pytest.approx([1.5] * 12, abs=0.2)
    (tmp_path / "train.py").write_text(script(config, tmp_path / "scripted"), encoding="utf-8")
    runpy.run_path(str(tmp_path / "train.py"), run_name="__main__")
    assert logged(tmp_path / "scripted") == logged(run)
    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [30, 30]


@pytest.mark.parametrize(("recipe", "context"), [("trex", "Online"), ("bc", "Offline")])
def test_describe_needs_no_dataset(capsys, recipe, context):
    assert main(["describe", recipe]) == 0
    tree = capsys.readouterr().out
    assert tree.startswith(f"Task({context}RLContext)")
    assert "data_fetcher" in tree


def succeeding(env):
    class Succeeding(gym.Wrapper):
        def step(self, action):
            *outcome, _ = self.env.step(action)
            return *outcome, {"is_success": True}

    return Succeeding(env)


@pytest.mark.slow
def test_a_run_that_reached_its_success_rate_goes_on_only_when_asked(tmp_path, capsys):
    config = small("bc", stop_success=1, wrappers=[f"{__name__}:succeeding"])
    run = train(config, tmp_path / "run", "--trust-code")
    assert main(["resume", str(run), "--trust-code"]) == 0
    assert "to go on, give --max-train-iters" in capsys.readouterr().out
    assert logged(run)[-1]["train_iter"] == 27
    assert main(["resume", str(run), "--max-train-iters", "60", "--trust-code"]) == 0
    assert logged(run)[-1]["train_iter"] == 60


@pytest.mark.slow
def test_bc_plots_and_exports(tmp_path):
    import onnxruntime

    run = train(small("bc"), tmp_path / "run")
    assert main(["plot", str(run), "--output", str(tmp_path / "curve.svg")]) == 0
    assert "updates" in (tmp_path / "curve.svg").read_text()
    assert main(["export", str(run)]) == 0
    obs = np.float32([[0.6, 0.8, -3]])
    (action,) = onnxruntime.InferenceSession(run / "policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action[0], load_policy(run).act(obs[0]), atol=1e-5)
