import shutil
from pathlib import Path

import minari
import numpy as np
import pytest

from rlweave import load_policy
from rlweave.data.datasets import load_demonstrations
from rlweave.framework import RlweaveWarning
from tests.cli.conftest import TINY_PPO
from tests.runs import differences, tiny_config, train


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Checkpoints 1 to 5, at 26 steps an iteration, and one more from where the run ended."""
    settings = {"max_env_steps": 530, "checkpoint_env_steps": 100, "eval_env_steps": None}
    config = tiny_config("ppo", snapshots=True, **settings)
    return train(config, tmp_path_factory.mktemp("teacher") / "run")


def facts(folder, name):
    dataset = minari.MinariDataset(Path(folder, "data"))
    return [e[name] for e in dataset.storage.get_episode_metadata(range(len(dataset)))]


def test_the_episodes_are_real_ranked_and_repeatable(cli, teacher):
    words = "demos", teacher, "--first", 2, "--last", 5, "--step", 2, "--episodes", 2
    assert "wrote set: 4 episodes" in cli(*words, "--output", "set").out
    assert facts("set", "checkpoint") == [2, 2, 4, 4]  # not 6, which is past the last
    assert facts("set", "env_step") == [208, 208, 416, 416]
    assert facts("set", "rank") == [0, 0, 1, 1]
    assert len(set(facts("set", "seed"))) == 4
    dataset = minari.MinariDataset("set/data")
    env = dataset.recover_environment()
    for episode, seed, total in zip(
        dataset, facts("set", "seed"), facts("set", "return"), strict=True
    ):
        first = env.reset(seed=seed)[0]
        obs, rewards, ends, *_ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_array_equal(episode.observations, [first, *obs])
        assert (total, episode.terminations.tolist()) == (sum(rewards), list(ends))
    cli(*words, "--output", "again")
    assert not differences(*(load_demonstrations(name).episodes for name in ("set", "again")))
    # A checkpoint plays with the seed plus its place in the range.
    cli(
        "demos", teacher, "--first", 4, "--last", 4, "--seed", 1, "--episodes", 2, "--output", "one"
    )
    assert not differences(
        load_demonstrations("one").episodes, load_demonstrations("set").episodes[2:]
    )


def test_each_way_to_rank(cli, teacher):
    def ranked(*words):
        cli(
            "demos", teacher, "--last", 3, "--episodes", 2, "--output", "set", "--overwrite", *words
        )
        return np.array(facts("set", "rank"))

    def order(values):
        return np.sign(np.subtract.outer(values, values)).tolist()

    assert ranked("--ranks", 2.5, -1, 7).tolist() == [1, 1, 0, 0, 2, 2]
    assert ranked("--ranks", 6, 5, 4, 3, 1, 1).tolist() == [4, 3, 2, 1, 0, 0]
    returns = np.array(facts("set", "return"))
    assert order(ranked("--rank-by", "return")) == order(returns)
    means = (returns[::2] + returns[1::2]).repeat(2)
    assert order(ranked("--rank-by", "mean-return")) == order(means) != order(returns)


def test_a_missing_snapshot_is_named_before_any_episode(cli, teacher):
    run = shutil.copytree(teacher, Path("run"))
    (run / "policies" / "iteration-0000000012.pt").unlink()
    result = cli("demos", run, "--last", 6, code=2)
    assert "no snapshot of checkpoint 3, 6; it has 1, 2, 4, 5" in result.err
    assert not result.out
    assert not (run / "demos").exists()
    assert "…" in cli("demos", run, "--last", "1e18", code=2).err
    cli("demos", run, "--episodes", 1)  # without a range, it plays what there is
    assert facts("run/demos", "env_step") == [104, 208, 416, 520]
    result = cli("demos", run, code=2)
    assert "holds a dataset" in result.err
    assert not result.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--first", 4, "--last", 2], "is after the last"),
        (["--ranks", 1, 2], "each of the 5 checkpoints, or for each of the 15 episodes"),
        (["--ranks", 1, "--rank-by", "return"], "leave one out"),
        (["--episodes", 0], "episodes must be at least 1"),
        (["--env", "Acrobot-v1"], "observation space"),
    ],
)
def test_bad_input(cli, teacher, words, message):
    assert message in cli("demos", teacher, "--output", "set", *words, code=2).err
    assert not list(Path().iterdir())


def test_a_run_without_snapshots_gives_its_final_policys(cli, trained):
    assert "3 episodes" in cli("demos", shutil.copytree(trained, Path("run"))).out


def test_a_hand_built_run_and_an_endless_episode(cli, teacher):
    run = shutil.copytree(teacher, Path("run"), ignore=shutil.ignore_patterns("config.toml"))
    assert "add --env" in cli("demos", run, code=2).err
    with pytest.warns(RlweaveWarning, match="cut off at 3 steps"):
        cli("demos", run, "--env", "CartPole-v1", "--episodes", 1, "--max-episode-steps", 3)
    assert facts("run/demos", "checkpoint") == [1, 2, 3, 4, 5, 6]
    assert load_demonstrations("run/demos").episodes[0]["truncated"].tolist() == [
        False,
        False,
        True,
    ]


@pytest.mark.slow
def test_epsilon_sets_how_far_dqn_strays_from_its_snapshot(cli, tmp_path):
    run = train(tiny_config("dqn", max_env_steps=100, snapshots=True), tmp_path / "run")

    def strayed(*words):
        cli("demos", run, "--episodes", 30, "--overwrite", *words)
        policy, episodes = load_policy(run), load_demonstrations(run / "demos").episodes
        steps = [step for e in episodes for step in zip(e["obs"], e["action"], strict=True)]
        return np.mean([policy.act(obs) != action for obs, action in steps])

    assert strayed("--epsilon", 0) == 0
    assert strayed() == pytest.approx(0.1, abs=0.04)  # half of the random actions agree


def test_masks_are_recorded(cli):
    cli("train", *TINY_PPO, "--env", "Taxi-v4", "--snapshots", "--run-dir", "taxi")
    cli("demos", "taxi", "--episodes", 2, "--env-kwargs", "max_episode_steps=5")
    for episode in load_demonstrations("taxi/demos").episodes:
        assert episode["action_mask"][range(5), episode["action"]].all()
        assert not episode["action_mask"].all()
