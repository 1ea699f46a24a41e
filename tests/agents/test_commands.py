"""Runs of several agents, from the command line."""

import json
from pathlib import Path
from shutil import copytree

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces

from rlweave import OnlineRLContext, Task, load_policy
from rlweave.cli import main
from rlweave.envs import make_env
from rlweave.middleware import checkpointer, collector
from rlweave.policies import PPOPolicy, policy_for
from rlweave.testing import ScriptedWorld
from tests.agents.worlds import BAZAAR, Bazaar
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, differences, logged, tiny_config, train

BOXES = {"env_kwargs": {"boxes": True}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = tiny_config("mappo", BAZAAR, max_env_steps=260, agent_index=True, snapshots=True)
    return train(config, tmp_path_factory.mktemp("agents") / "run")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    def cli(*arguments, code=0):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == code, capsys.readouterr().err
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return cli


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("mappo", {"policy": {"lstm_size": 4}, "groups": {"late": "buyer_2"}}),
        ("dqn", {"team_reward": "group", "env_workers": 1}),
        ("sac", BOXES | {"world_state": True}),
        pytest.param("td3", BOXES, marks=pytest.mark.slow),
        pytest.param("pg", {"env": "pettingzoo/mpe2.simple_spread_v4"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_exactly(cli, recipe, changes):
    config = tiny_config(recipe, BAZAAR, max_env_steps=260).merged(changes)
    train(config, Path("whole"))
    train(config.merged({"max_env_steps": 130}), Path("parts"))
    assert "warning" not in cli("resume", "parts", "--max-env-steps", 260).err
    assert_same_run(Path("whole"), Path("parts"))


def test_eval_scores_each_group_and_films_the_world(cli, run):
    scores = json.loads(cli("eval", run, "--episodes", 3, "--json").out)
    assert [*scores["groups"]] == ["buyer", "seller"] and scores["lengths"] == [7, 7, 7]
    shown = cli("eval", run, "--episodes", 3, "--video", "film.mp4").out
    assert f"mean return {scores['mean_return']:.2f}" in shown
    assert f"  seller: {scores['groups']['seller']['mean_return']:.2f}" in shown
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 8


def test_each_groups_curves_are_logged_and_plotted(cli, run):
    row = logged(run)[-1]
    assert {"seller/eval/return_mean", "buyer/episode/return_mean", "buyer/train/loss"} <= {*row}
    out = cli("plot", run, "--metric", "seller/episode/return").out
    assert "wrote curves.png: seller/episode/return_mean" in out


def test_each_group_is_exported_without_the_worlds_state(cli, run):
    cli("export", run)
    team, (obs, infos) = load_policy(run), Bazaar().reset(seed=0)
    wanted = team.act(obs, infos=infos)
    buyer = {"obs.observation": obs["buyer_0"], "obs.agent_index": 0}
    buyer["action_mask"] = infos["buyer_0"]["action_mask"] > 0
    seller = {f"obs.{key}": x for key, x in obs["seller"].items()} | {"obs.agent_index": 0}
    for group, agent, inputs in (("buyer", "buyer_0", buyer), ("seller", "seller", seller)):
        rows = {key: np.array([x]) for key, x in inputs.items()}
        assert session_of(run / f"policy-{group}.onnx").run(None, rows)[0] == wanted[agent]
    assert "add --group" in cli("export", run, "--output", "x.onnx", code=2).err
    assert "did you mean 'seller'" in cli("export", run, "--group", "seler", code=2).err


def test_a_new_run_starts_from_each_groups_weights(cli, run):
    config = tiny_config("mappo", BAZAAR, max_env_steps=0, agent_index=True, seed=5)
    new = train(config.merged({"init_from": str(run)}), Path("new"))
    for group in ("buyer", "seller"):
        assert not differences(*(load_policy(x, group=group).weights() for x in (run, new)))


@pytest.mark.parametrize("is_team", [False, True])
def test_a_run_built_by_hand_is_scored_as_its_agents_were_grouped(cli, is_team):
    name, groups = "pettingzoo/mpe2.simple_spread_v4", {"lead": "agent_0"} if is_team else None
    env = make_env(name, groups=groups, agent_index=True, world_state=True)
    policy = (
        policy_for(env, PPOPolicy)
        if is_team
        else PPOPolicy(env.observation_space, env.action_space)
    )
    Task(OnlineRLContext()).use(collector(policy, env, steps=1), checkpointer("run")).run(
        max_iterations=1
    )
    assert ("  lead: " in cli("eval", "run", "--env", name, "--episodes", 1).out) == is_team


def test_groups_are_typed_as_keywords(cli):
    flags = "--groups", "a=buyer_0,buyer_2", "b=buyer_1", "--max-env-steps", 0
    cli("train", "ppo", "--env", BAZAAR, *flags, "--run-dir", "run")
    assert [x.agents for x in load_policy("run").groups.values()] == [
        ("buyer_0", "buyer_2"),
        ("buyer_1",),
        ("seller",),
    ]


def test_what_is_for_one_agent_says_so(cli, run):
    for arguments, message in [
        (["train", "mappo", "--env", "CartPole-v1"], "which mappo uses, is for several agents"),
        (["train", "pg", "--env", BAZAAR], "several groups"),
        (["train", "ppo-rnd", "--env", BAZAAR], "each needs a policy of its own"),
        (["train", "ppo", "--env", BAZAAR, "--workers", 1], "with env_workers"),
        (["demos", run], "dataset is of one agent"),
    ]:
        assert message in cli(*arguments, code=2).err


def test_a_world_that_came_with_a_run_is_not_imported(cli, run, monkeypatch):
    config = copytree(run, Path("theirs")) / "config.toml"
    config.write_text(config.read_text().replace("tests.agents.worlds", "their_world"))
    Path("theirs/their_world.py").write_text("open('ran', 'w')")
    monkeypatch.chdir("theirs")
    assert "--trust-code" in cli("eval", ".", code=2).err
    assert not Path("ran").exists()


class Pictures(ScriptedWorld):
    """Its agents see images, and one of them never appears."""

    def __init__(self):
        super().__init__({"a_0": (5.0,) * 3, "a_1": (None, 5.0), "ghost": ()})
        self._observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def observation(self, agent, step):
        return np.full((8, 8, 3), step, np.uint8)


parallel_env = Pictures


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("recipe", ["mappo", "dqn"])
def test_a_group_that_never_appears_learns_nothing(cli, recipe):
    changes = {"groups": {"ghost": "ghost"}, "reward_clip": 1.0, "max_env_steps": 78}
    folder = train(tiny_config(recipe, f"pettingzoo/{__name__}", **changes), Path("run"))
    keys = {key for row in logged(folder) for key in row}
    assert "a/train/loss" in keys
    assert not [key for key in keys if key.startswith(("ghost/train", "ghost/episode"))]
    assert "mean return 10.00" in cli("eval", folder, "--episodes", 1).out
