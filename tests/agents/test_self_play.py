"""Opponents in evaluations, the pool of past selves, and matches between runs."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3

import rlweave
from rlweave import OnlineRLContext, Task, load_policy
from rlweave.envs import make_env
from rlweave.framework import ConfigError
from rlweave.framework.batch import as_arrays
from rlweave.middleware import collector, evaluator, self_player
from rlweave.policies import PPOPolicy, policy_for
from rlweave.testing import check_middleware, run_middleware
from tests.agents.games import Cards, Script
from tests.cli.conftest import cli  # noqa: F401
from tests.policies.test_export import session_of
from tests.runs import assert_same_run, logged, tiny_config, train

CARDS, TICTACTOE = "pettingzoo/tests.agents.games", "pettingzoo/pettingzoo.classic.tictactoe_v3"
SIDES = {"first": "a", "second": "b"}


def lowest(obs, action_mask):
    return int(action_mask.argmax())


class Lowest:
    def collect(self, obs, action_mask, deterministic=False):
        return action_mask.byte().argmax(1), None


@pytest.mark.parametrize("opponent", [lowest, Lowest(), f"{__name__}:lowest"])
def test_the_policy_takes_each_seat_in_turn(opponent):
    """Whoever begins wins, as both fill the board from its first square."""
    ctx = run_middleware(
        evaluator(Lowest(), make_env(tictactoe_v3.env, 3), episodes=7, opponent=opponent)
    )
    assert ctx.eval_output.returns.tolist() == [1, -1, 1, -1, 1, -1, 1]
    logged = {k: x.mean for k, x in ctx.metrics.summary().items()}
    assert [logged[f"eval/{x}"] for x in ("win", "draw", "loss")] == pytest.approx(
        [4 / 7, 0, 3 / 7]
    )


def test_a_function_is_asked_only_on_its_own_turns():
    def opponent(obs, agent, action_mask):
        asked.append((agent, int(obs)))
        return lowest(obs, action_mask)

    asked = []
    run_middleware(evaluator(Lowest(), make_env(Cards), episodes=2, opponent=opponent))
    assert asked == [("b", 1), ("b", 2), ("b", 4), ("a", 0), ("a", 3)]


def test_the_default_opponent_is_random_unless_the_players_share_their_rewards():
    def shared():
        return Script([("a", {"a": 1, "b": 1}), ("b", {"a": -1, "b": -1}, "ab")])

    scores = [
        run_middleware(evaluator(Lowest(), make_env(Cards, 5), episodes=40, **x)).eval_output
        for x in ({}, {"opponent": "random"}, {"opponent": "self"})
    ]
    assert scores[0].returns.tolist() == scores[1].returns.tolist() and scores[0].returns.any()
    assert not scores[2].returns.any()
    assert "outcomes" not in run_middleware(evaluator(Lowest(), make_env(shared))).eval_output


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (0, r"cheat chose 0 for player_2, which is illegal; the legal actions were \[1, 2"),
        (9, "cheat chose 9 for player_2"),
        (None, "cheat chose None"),
        (1.5, "cheat chose 1.5"),
    ],
)
def test_an_illegal_move_names_the_opponent(move, message):
    def cheat(obs):
        return move

    with pytest.raises(ConfigError, match=message):
        run_middleware(evaluator(Lowest(), make_env(tictactoe_v3.env), opponent=cheat))


def test_one_agent_has_no_opponent():
    env = make_env("CartPole-v1")
    policy = policy_for(env, PPOPolicy)
    with pytest.raises(ConfigError, match="an opponent is for a game with several players"):
        evaluator(policy, env, opponent="random")
    with pytest.raises(ConfigError, match="self-play is for a game"):
        self_player(policy, env)


def preferring(policy, action):
    with torch.no_grad():
        [*policy.actor.parameters()][-1].copy_(torch.eye(3)[action] * 50)


def test_past_selves_move_as_they_did_and_nothing_learns_from_their_moves():
    env, ran = make_env(lambda: Script([("a", {"a": 1}), ("b", {"b": 3}, "ab")]), 4), []
    policy = PPOPolicy(env.observation_space, env.action_space)
    preferring(policy, 2)
    rivals = self_player(policy, env, share=1, env_steps=10**6)
    task = Task(OnlineRLContext()).use(
        collector(
            policy,
            env,
            steps=10,
            before_step=[rivals, lambda ctx: ran.append(as_arrays(ctx.action).reshape(4, 2))],
        )
    )
    task.run(max_iterations=1)
    with torch.no_grad():
        [*policy.actor.parameters()][-1].copy_(torch.tensor([50, 50, 0]))
    ctx = task.run(max_iterations=2)
    steps, moves = (
        as_arrays(ctx.trajectories),
        np.array([x[:, t % 2] for t, x in enumerate(ran[10:])]),
    )
    assert (moves == 2).sum() == steps["valid"].sum() == 20  # one seat of each game
    assert (steps["action"][steps["valid"]] != 2).all()
    returns = ctx.metrics.summary()["episode/return"]
    assert (returns.mean, returns.min, returns.max) == (2, 1, 3)


def test_the_pool_is_bounded_and_spans_the_run():
    env = make_env(Cards)
    policy = PPOPolicy(env.observation_space, env.action_space)

    def stamp(ctx):
        policy.load_weights(policy.weights() | {name: torch.full_like(weight, ctx.env_step)})

    name, weight = [*policy.named_parameters()][-1]
    rivals = self_player(policy, env, pool_size=4, env_steps=5)
    task = Task(OnlineRLContext()).use(stamp, collector(policy, env, steps=5, before_step=rivals))
    task.run(max_env_steps=400)
    ages = [x[""][name].item() for x in task.objects["pool"].weights]
    assert 2 < len(ages) <= 4 and ages == sorted(ages) and ages[0] < 150 < 300 < ages[-1]


def test_the_declaration_is_complete():
    team = policy_for(env := make_env(Cards, 2, groups=SIDES), PPOPolicy)
    assert (
        check_middleware(collector(team, env, steps=9, before_step=self_player(team, env))).env_step
        == 18
    )


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("ppo", {"env": TICTACTOE}),
        pytest.param(
            "dqn",
            {"env": CARDS, "groups": SIDES, "policy": {"gru_size": 3, "last_reward": True}},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "ppo", {"env": "pettingzoo/pettingzoo.classic.rps_v2"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_resumes_exactly_with_its_pool(recipe, settings, cli, tmp_path):  # noqa: F811
    config = tiny_config(
        recipe, self_play=True, eval_episodes=4, collect_steps=99, eval_env_steps=700, **settings
    )
    whole = train(config.merged({"max_env_steps": 2300}), tmp_path / "whole")
    cut = train(config.merged({"max_env_steps": 1300}), tmp_path / "cut")
    cli("resume", cut, "--max-env-steps", 2300)
    assert_same_run(whole, cut)
    assert any("eval/win" in row for row in logged(whole))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that has learned nothing, and one that has."""
    folder = tmp_path_factory.mktemp("games")
    settings = {
        "collect_steps": 40,
        "epochs": 4,
        "eval_env_steps": None,
        "quiet": True,
        "self_play": True,
    }
    for name, rate in (("idle", 0), ("keen", 0.02)):
        rlweave.train(
            "ppo",
            env=CARDS,
            max_env_steps=2500,
            policy={"learning_rate": rate, "hidden_sizes": (8,)},
            run_dir=folder / name,
            **settings,
        )
    return folder


def test_a_run_is_an_opponent_in_eval_and_in_train(runs, cli):  # noqa: F811
    flags = "--episodes", 100, "--opponent"
    found = json.loads(cli("eval", runs / "keen", *flags, runs / "idle", "--json").out)
    assert (
        found["wins"] > 2 * found["losses"]
        and found["wins"] + found["draws"] + found["losses"] == 100
    )
    assert found["mean_return"] == pytest.approx((found["wins"] - found["losses"]) / 100)
    assert "from seat 2: won" in cli("eval", runs / "keen", *flags, f"{__name__}:lowest").out
    assert "there is no" in cli("eval", runs / "keen", *flags, "randon", code=2).err
    shutil.copytree(runs / "keen", "rival")
    cli(
        "train",
        "ppo",
        "--env",
        CARDS,
        "--opponent",
        "rival",
        "--max-env-steps",
        1,
        "--run-dir",
        "new",
    )
    assert rlweave.open_run("new").config.opponent == str(Path("rival").absolute())
    file = Path("rival/config.toml")
    for name, code in ((f"{__name__}:lowest", 0), ("shutil:rmtree", 2)):
        file.write_text(re.sub("(?m)^opponent = .*", f'opponent = "{name}"', file.read_text()))
        assert ("needs your trust" in cli("eval", "rival", code=code).err) == bool(code)
    file.write_text(file.read_text().replace("shutil:rmtree", "random"))
    assert "different opponents" in cli("compare", "new", "rival", code=2).err


def test_python_gives_a_function_or_a_policy(runs, tmp_path):
    def mine(obs, action_mask):
        return lowest(obs, action_mask)

    short = {"env": CARDS, "max_env_steps": 1, "collect_steps": 5, "quiet": True}
    first = rlweave.train("ppo", opponent=mine, run_dir=tmp_path / "a", **short)
    with pytest.raises(ConfigError, match=r"open_run\(path, opponent="):
        rlweave.open_run(first.path).evaluate()
    assert rlweave.open_run(first.path, opponent=mine).evaluate() == first.evaluate(opponent=lowest)
    second = rlweave.train(
        "ppo", opponent=load_policy(runs / "keen"), run_dir=tmp_path / "b", **short
    )
    assert rlweave.open_run(second.path).evaluate() == second.evaluate(opponent=runs / "keen")


def test_compare_plays_runs_against_each_other(runs, cli):  # noqa: F811
    (match,) = json.loads(cli("compare", runs, "--games", 200, "--json").out)["matches"]
    assert (Path(match["run"]).name, Path(match["against"]).name) == ("idle", "keen")
    assert match["score"] == (match["wins"] + match["draws"] / 2) / 200
    assert match["interval"][0] < match["score"] < match["interval"][1] < 0.5
    assert "95% interval" in cli("compare", runs, "--games", 10).out
    assert "two or more runs" in cli("compare", runs / "keen", "--games", 10, code=2).err


def three_players():
    return Script([("a", {}), ("b", {}), ("c", {"a": 1}, "abc")], "abc")


def test_equals_score_a_half_among_three_players_and_another_game_is_refused(runs, tmp_path):
    for seed in (0, 1):
        rlweave.train(
            "ppo",
            env=three_players,
            seed=seed,
            max_env_steps=1,
            collect_steps=3,
            quiet=True,
            run_dir=tmp_path / f"{seed}",
        )
    (match,) = rlweave.compare(tmp_path, games=12, trust_code=True)["matches"]
    assert (match["score"], match["returns"]) == (0.5, pytest.approx([1 / 3] * 2))
    with pytest.raises(ConfigError, match="only runs that see one game alike"):
        rlweave.compare(tmp_path, runs, games=12, trust_code=True)


def test_a_function_with_other_arguments_is_told_which_it_may_have():
    with pytest.raises(ConfigError, match="only agent, action_mask and rng"):
        run_middleware(evaluator(Lowest(), make_env(Cards), opponent=lambda obs, mask: 0))


def test_a_game_is_not_diagnosed_by_its_training_returns(tmp_path):
    settings = {"collect_steps": 5, "log_env_steps": 40, "eval_env_steps": 400, "quiet": True}
    run = rlweave.train(
        "ppo", env=three_players, max_env_steps=1200, epochs=1, run_dir=tmp_path / "run", **settings
    )
    assert "no-gain" not in [x.name for x in run.diagnose()]


def test_act_and_the_export_take_a_players_observation_with_its_mask(cli, tmp_path):  # noqa: F811
    folder = train(tiny_config("ppo", TICTACTOE, max_env_steps=100), tmp_path / "run")
    cli("export", folder)
    policy, session, game = (
        load_policy(folder),
        session_of(folder / "policy.onnx"),
        tictactoe_v3.env(),
    )
    game.reset(seed=0)
    for player in game.agent_iter():
        obs, _, terminated, _, _ = game.last()
        if terminated:
            break
        (exported,) = session.run(None, {f"obs.{key}": x[None] for key, x in obs.items()})
        assert policy.act(obs) == policy.act({player: obs})[player] == exported[0]
        assert obs["action_mask"][exported[0]]
        game.step(exported[0])
