"""Turn-based games: a transition runs from one of a player's turns to its next."""

import numpy as np
import pytest
import torch
from pettingzoo.classic import tictactoe_v3

from rlweave import OnlineRLContext, Task, repeat
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError
from rlweave.framework.batch import as_arrays
from rlweave.middleware import (
    collector,
    data_fetcher,
    data_pusher,
    epochs,
    evaluator,
    for_each_group,
    gae_estimator,
    trainer,
)
from rlweave.policies import DQNPolicy, PPOPolicy, policy_for
from rlweave.testing import run_middleware
from tests.agents.games import PROBES, Cards, Endless, Script


def probe(name):
    if name == "a truncation":
        return Endless, {0: 1}
    moves, values = PROBES[name]
    return lambda: Script(moves, sorted({x[0] for x in moves})), values


def played(env, steps, policy=None):
    policy = policy or policy_for(env, PPOPolicy)
    return as_arrays(run_middleware(collector(policy, env, steps=steps)).trajectories)


def test_each_row_has_its_own_turns_in_order_and_all_that_came_between():
    steps = played(make_env(probe("a double move")[0]), 8)
    assert steps["valid"].T.tolist() == [[True] * 4 + [False] * 4] * 2
    real = {name: x[:4].T.tolist() for name, x in steps.items() if np.ndim(x) == 2}
    assert real["obs"] == [[0, 1] * 2, [2, 3] * 2]
    assert real["next_obs"] == [[1, 4] * 2, [3, 4] * 2]
    assert real["reward"] == [[0.5, -0.5] * 2, [0, 1] * 2]  # b's 9 came before it had moved
    assert real["terminated"] == [[False, True] * 2] * 2
    assert real["episode_step"] == [[0, 1] * 2] * 2
    assert len({*np.ravel(real["episode_id"])}) == 4
    for field, mask in (("obs", "action_mask"), ("next_obs", "next_action_mask")):
        assert (steps[mask][:4].argmin(2) == steps[field][:4] % 3).all()
    assert (steps["action"][:4] != steps["obs"][:4] % 3).all()


@pytest.mark.parametrize("kind", [PPOPolicy, DQNPolicy])
@pytest.mark.parametrize("name", [*PROBES, "a truncation"])
def test_the_values_of_a_probe_are_learned(name, kind):
    game, wanted = probe(name)
    env, buffer = make_env(game, 4), ReplayBuffer(500, n_step=2)
    options = {"target_period": 5} if kind is DQNPolicy else {}
    policy = kind(
        env.observation_space,
        env.action_space,
        gamma=0.5,
        hidden_sizes=(16,),
        learning_rate=5e-3,
        **options,
    )
    if kind is PPOPolicy:
        updates = [gae_estimator(policy), epochs(trainer(policy), times=6, batch_size=32)]
    else:
        updates = [data_pusher(buffer), repeat(data_fetcher(buffer, 32), trainer(policy), times=6)]
    collect = collector(policy, env, steps=7, random_steps=10**6 * (kind is DQNPolicy))
    Task(OnlineRLContext()).use(collect, *updates).run(max_iterations=70)
    obs = torch.tensor([*wanted])
    with torch.no_grad():
        values = (
            policy.q_values(obs)[range(len(obs)), (obs + 1) % 3]
            if kind is DQNPolicy
            else policy.assess({"obs": obs})[1]
        )
    assert values.tolist() == pytest.approx([*wanted.values()], abs=0.08)


def test_an_advantage_reaches_back_over_the_other_players_turns():
    env = make_env(probe("a knocked-out player")[0])
    policy = PPOPolicy(env.observation_space, env.action_space, gamma=0.5)
    task = Task(OnlineRLContext()).use(
        collector(policy, env, steps=5), gae_estimator(policy, gae_lambda=1)
    )
    steps = as_arrays(task.run(max_iterations=1).trajectories)
    found = dict(zip(steps["obs"][steps["valid"]], steps["returns"][steps["valid"]], strict=True))
    assert found == pytest.approx(PROBES["a knocked-out player"][1], abs=1e-5)


def test_a_player_who_never_moves_has_a_return_and_no_transition():
    def game():
        return Script([("a", {"a": -1, "b": 3}, "ab")])

    assert played(make_env(game), 4)["valid"].sum(0).tolist() == [4, 0]
    env = make_env(game, 2)
    ctx = run_middleware(evaluator(policy_for(env, PPOPolicy), env, episodes=4))
    assert ctx.eval_output.returns.tolist() == [-1, 3] * 2
    assert ctx.eval_output.outcomes.tolist() == [-1, 1] * 2


@pytest.mark.parametrize("groups", [{}, {"first": "a", "second": "b"}])
def test_a_memory_moves_only_on_its_players_turns(groups):
    env = make_env(
        lambda: Script([(x, {"a": k, "b": -k}, "ab" * (k == 6)) for k, x in enumerate("abbaaab")]),
        2,
        groups=groups,
    )
    options = {"gru_size": 4, "last_action": True, "last_reward": True, "learning_rate": 0.0}
    team = policy_for(env, PPOPolicy, **options, normalize_observations=False)
    steps = played(env, 14, team)
    for column, name in ((0, min(team)), (-1, max(team))):
        own = {
            k: x[name] if groups and isinstance(x, dict) and name in x else x
            for k, x in steps.items()
        }
        last = {}
        for t in own["valid"][:, column].nonzero()[0]:
            if not own["episode_step"][t, column]:
                team[name].reset()
            team[name].act(own["obs"][t, column], action_mask=own["action_mask"][t, column], **last)
            last = {
                "last_action": own["action"][t, column],
                "last_reward": own["reward"][t, column],
            }
            if not own["terminated"][t, column]:
                wanted, state = (
                    team[name]._acting["act"].state[0],
                    own["inference_output"]["state"][t + 1, column],
                )
                np.testing.assert_allclose(state[:4], wanted[:4], atol=1e-6)
                assert (
                    state[-1] == last["last_reward"] and state[4:7].argmax() == last["last_action"]
                )

    def updates(each):
        return [gae_estimator(each), epochs(trainer(each), batch_size=64, sequence_length=4)]

    task = Task(OnlineRLContext()).use(
        collector(team, env, steps=9), *for_each_group(team, updates)
    )
    assert task.run(max_iterations=3).train_output.approx_kl < 1e-7


def test_workers_give_the_same_steps():
    one, other = (played(make_env(Cards, 2, workers=k), 12) for k in (0, 1))
    assert all(np.array_equal(one[x], other[x]) for x in ("obs", "action", "reward", "valid"))


def test_a_game_that_ends_on_an_illegal_move_blames_the_player_who_made_it():
    steps = played(make_env(tictactoe_v3.env, 4, mask_key=None), 30)
    valid, rows = steps["valid"], np.indices(steps["valid"].shape)
    is_illegal = steps["obs"]["action_mask"][*rows, steps["action"]] == 0
    assert is_illegal[valid].sum() > 10
    assert (steps["reward"][valid & is_illegal] == -1).all() and steps["terminated"][
        valid & is_illegal
    ].all()


class Stuck(Script):
    def _was_dead_step(self, action):
        pass


class Vanishing(Script):
    def _was_dead_step(self, action):
        self.agents = []


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (Stuck, {}, "stays in `agents` after step"),
        (Vanishing, {}, "left the game without a last turn"),
        (Script, {"team_reward": "all"}, "team_reward is for agents that act at once"),
        (Script, {"world_state": True}, "needs a state"),
    ],
)
def test_what_would_lose_a_result_is_refused(kind, keywords, message):
    with pytest.raises((ConfigError, EnvError), match=message):
        played(make_env(lambda: kind(PROBES["the loser's last reward"][0]), **keywords), 4)
