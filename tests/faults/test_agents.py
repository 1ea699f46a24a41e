"""Rows 61 and 67: all that happens to an agent counts, and many agents take linear room."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from rlweave import OnlineRLContext, Task
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import EnvError
from rlweave.framework.batch import as_arrays
from rlweave.framework.migrations import upgraded
from rlweave.framework.tree import flatten
from rlweave.middleware import collector, data_pusher, evaluator, for_each_group
from rlweave.policies import PPOPolicy, policy_for
from rlweave.testing import ScriptedWorld, run_middleware


class Relay(ParallelEnv):
    """Each agent sees the time, and leaves at its own. The first is paid `late` after that."""

    metadata = {}  # noqa: RUF012

    def __init__(self, ends=(2, 5), late=8.0, successes=(), returns_at=None):
        self.possible_agents = [f"a_{k}" for k in range(len(ends))]
        self.ends = dict(zip(self.possible_agents, ends, strict=True))
        self.late, self.successes, self.returns_at = late, successes, returns_at

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return {x: np.zeros(1, "f") for x in self.agents}, {}

    def step(self, actions):
        self.time += 1
        rewards = {"a_0": self.late} | dict.fromkeys(actions, 1.0)
        ended = {x: self.time in (self.ends[x], max(self.ends.values())) for x in actions}
        self.agents = [x for x in actions if not ended[x]] + ["a_0"] * (
            self.time == self.returns_at
        )
        pairs = zip(self.possible_agents, self.successes, strict=False)
        infos = {x: {"is_success": ended.get(x) and is_good} for x, is_good in pairs}
        return {x: np.float32([self.time]) for x in self.ends}, rewards, ended, {}, infos


def pipeline(steps=5, groups=None, team_reward=None, **world):
    env = make_env(partial(Relay, **world), groups=groups, team_reward=team_reward)
    team = policy_for(env, PPOPolicy, gamma=0.5, hidden_sizes=(4,))
    push = for_each_group(team, lambda _: [data_pusher(ReplayBuffer(99))])
    task = Task(OnlineRLContext()).use(collector(team, env, steps=steps), *push)
    return task, team


def last_rewards(task, episodes=3):
    """By the time at which they began, the rewards of the first agent's terminations."""
    task.run(max_env_steps=5 * episodes)
    rows = as_arrays(task.objects["buffer"][:])
    is_last = rows["terminated"] & (rows["obs"][:, 0] < 4)
    assert (rows["next_obs"] == rows["obs"] + 1).all()
    return [*zip(rows["obs"][is_last, 0].tolist(), rows["reward"][is_last].tolist(), strict=True)]


@pytest.mark.parametrize("groups", [None, {"first": "a_0"}])
@pytest.mark.parametrize("steps", [1, 3, 5])
def test_row_61_a_late_reward_goes_to_the_agents_last_transition(steps, groups):
    """Try: it leaves with 1, and gets 8 in each of three more steps, at γ 0.5. Right: 8."""
    task, _ = pipeline(steps, groups)
    assert last_rewards(task)[1:] == [(1, 1 + 4 + 2 + 1)] * 2
    assert len(task.objects["buffer"]) == 3 * (2 if groups else 7)


def test_row_61_it_waits_only_until_the_agent_is_back():
    assert last_rewards(pipeline(returns_at=3)[0])[1:] == [(1, 1 + 4)] * 2


def test_row_61_a_teams_later_reward_counts_for_one_who_has_left():
    assert last_rewards(pipeline(late=0.0, team_reward="all")[0])[1:] == [(1, 1.875)] * 2


def test_row_61_a_waiting_transition_is_saved_with_the_run():
    (whole, _), (cut, _), (rest, _) = (pipeline(1) for _ in range(3))
    cut.run(max_env_steps=8)
    rest.load_state_dict(cut.state_dict())
    assert last_rewards(rest) == last_rewards(whole)


def test_row_61_late_rewards_are_in_the_scores():
    task, team = pipeline()
    evaluate = evaluator(team, make_env(Relay), episodes=1)
    ctx = task.use(evaluate).run(max_iterations=1)
    assert ctx.eval_value == ctx.metrics.summary()["episode/return"].mean == (2 + 24 + 5) / 2


@pytest.mark.parametrize("successes", [(False, True, True), (True, False, True), (True,) * 3])
def test_row_61_every_agents_own_outcome_counts(successes):
    env = make_env(partial(Relay, ends=(2, 3, 4), successes=successes), 2)
    evaluator(policy_for(env, PPOPolicy), env, episodes=4)(ctx := OnlineRLContext())
    assert ctx.eval_output.successes.tolist() == [all(successes)] * 4


@pytest.mark.parametrize(
    ("place", "name"), [(0, "observations"), (2, "terminations"), (4, "infos")]
)
def test_row_66_a_worlds_result_that_is_no_dict_is_named(place, name):
    class Loose(Relay):
        def step(self, actions):
            results = super().step(actions)
            return *results[:place], False, *results[place + 1 :]

    with pytest.raises(EnvError, match=f"its {name} are False; give a dict"):
        (env := make_env(Loose)).step(env.random_action())


def test_row_67_the_worlds_state_does_not_grow_with_a_crowd():
    def seen(agents, **options):
        env = make_env(partial(Relay, ends=[1, *[5] * (agents - 1)]), world_state=True, **options)
        return env.step(env.random_action()).transition["next_obs"]["world_state"]

    assert seen(40)["a"][1].tolist() == pytest.approx([1, 0, 39 / 40])
    assert seen(400)["a"].shape == (400, 3)
    assert sum(x[0].size for x in flatten(seen(40, pool_agents_above=None)).values()) == 80
    assert upgraded("config", 2, {"world_state": True})["pool_agents_above"] == "None"


class Duel(ScriptedWorld):
    """Red's first action pays it, and blue gets what is left of the total."""

    def __init__(self, total=0.0, is_rare=False):
        super().__init__(
            {"red": [0.0] * (12 if is_rare else 1), "blue": [0.0] * (12 if is_rare else 1)}
        )
        self.total = total

    def reset(self, seed=None, options=None):
        self.won = 1.0
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        self.won *= actions["red"] == 1
        return (
            obs,
            rewards if self.agents else {"red": self.won, "blue": self.total - self.won},
            *rest,
        )


class Always:
    def __init__(self, action):
        self.action = action

    def collect(self, obs, deterministic=False):
        return np.full(len(obs), self.action), None


@pytest.mark.parametrize("total", [0.0, 1.0])
def test_row_71_in_a_game_of_a_fixed_total_the_better_policy_scores_more(total):
    def score(action):
        env = make_env(lambda: Duel(total), 10)
        return run_middleware(evaluator(Always(action), env, episodes=400)).eval_value

    assert score(1) == pytest.approx((1 + total - 0.5) / 2, abs=0.06)
    assert score(1) - score(0) == pytest.approx(0.5)


def test_row_71_also_where_random_play_never_scores():
    ctx = run_middleware(evaluator(Always(1), make_env(lambda: Duel(is_rare=True), 2), episodes=4))
    assert ctx.eval_value == 0.5
