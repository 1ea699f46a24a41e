"""Teams of learning, frozen and scripted policies, in pipelines built by hand."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlweave import OnlineRLContext, Task, chain, load_policy
from rlweave.envs import make_env
from rlweave.envs.gym.backend import episode_seed
from rlweave.framework import CheckpointError, ConfigError, StateError, WiringError
from rlweave.middleware import (
    checkpointer,
    collector,
    epochs,
    epsilon_greedy,
    evaluator,
    for_each_group,
    for_group,
    gae_estimator,
    trainer,
)
from rlweave.policies import DQNPolicy, Frozen, PPOPolicy, Team, policy_for
from rlweave.testing import FakePolicy, ScriptedWorld, check_middleware, run_middleware
from tests.agents.worlds import BAZAAR, Bazaar
from tests.policies.cases import RAW
from tests.runs import differences

APART = {"a": "agent_0", "b": "agent_1"}


def small(group, kind=PPOPolicy, **options):
    return kind(group.observation_space, group.action_space, hidden_sizes=(8,), **options)


def updates(policy):
    return gae_estimator(policy), epochs(trainer(policy), batch_size=16)


def any_legal(obs, action_mask, rng):
    return rng.choice(np.flatnonzero(action_mask))


def test_each_group_learns_from_its_own_rows_alone():
    env = make_env(ScriptedWorld, 2, groups=APART)
    team = Team(env, {"a": FakePolicy(0), "b": FakePolicy(1)})
    ctx = check_middleware(chain(collector(team, env, steps=3), *for_each_group(team, updates)))
    for name, number, rows in (("a", 0, 6), ("b", 1, 4)):
        (batch,) = team[name].batches
        assert batch.reward.tolist() == [number + 1] * rows
        assert batch.action.tolist() == batch.obs[:, 0].tolist() == [number] * rows
        assert sorted(batch.inference_output.call.tolist()) == sorted(2 * [*range(rows // 2)])
    means = {name: x.mean for name, x in ctx.metrics.summary().items()}
    assert [means[f"{x}episode/return"] for x in ("a/", "b/", "")] == [3, 4, 3.5]
    assert {"a/train/loss", "b/train/loss"} <= means.keys() and "train/loss" not in means
    assert ctx.trajectories.reward.shape == (3, 4)  # whole again


def test_one_group_can_be_the_score():
    env = make_env(ScriptedWorld, 2, groups=APART)
    team = Team(env, {"a": lambda obs: 0, "b": lambda obs: 1})
    assert run_middleware(evaluator(team, env, episodes=3, group="b")).eval_value == 4


def test_a_function_is_given_what_its_agent_sees():
    env, calls = make_env(ScriptedWorld, agent_index=True), []
    team = Team(env, {"agent": lambda obs, agent: calls.append((agent, obs.tolist())) or 1})
    run_middleware(collector(team, env, steps=1))
    assert calls == [("agent_0", [0, 0]), ("agent_1", [1, 0])]
    assert env.call("actions") == [[{"agent_0": 1, "agent_1": 1}]]


def mixed(folder):
    torch.manual_seed(0)
    env = make_env(BAZAAR, 2, groups={"old": "buyer_0"})
    buyer = small(env.groups["buyer"], encoder=nn.Linear(2, 5), normalize_observations=True)
    old = small(env.groups["old"], DQNPolicy, normalize_observations=True)
    team = Team(env, {"buyer": buyer, "old": Frozen(old), "seller": any_legal})
    return Task(OnlineRLContext()).use(
        collector(team, env, steps=9), *for_each_group(team, updates), checkpointer(folder)
    )


def test_only_the_learner_changes_and_the_run_resumes_exactly(tmp_path):
    whole = mixed(tmp_path / "whole")
    team = whole.objects["policy"]
    before = team.snapshot()["members"]
    whole.run(max_iterations=4)
    after = team.snapshot()["members"]
    assert [x for x in differences(before["old"], after["old"]) if "masked" not in x] == []
    assert differences(before["buyer"], after["buyer"])
    mixed(tmp_path / "parts").run(max_iterations=2)
    (parts := mixed(tmp_path / "parts")).resume(tmp_path / "parts").run(max_iterations=4)
    assert differences(team.state_dict(), parts.objects["policy"].state_dict()) == []

    assert type(load_policy(tmp_path / "whole", group="old")) is DQNPolicy
    fresh = load_policy(tmp_path / "whole", into=mixed(tmp_path).objects["policy"])
    assert differences(fresh["buyer"].weights(), team["buyer"].weights()) == []
    for keywords, kind, message in [
        ({}, CheckpointError, "seller is scripted"),
        ({"group": "seller"}, CheckpointError, "nothing to load"),
        ({"group": "buyer"}, CheckpointError, "into=policy"),
        ({"group": "byer"}, ConfigError, "did you mean 'buyer'"),
        ({"into": team["buyer"]}, ConfigError, "name one group"),
        ({"into": policy_for(make_env(BAZAAR), PPOPolicy)}, StateError, "one by one"),
    ]:
        with pytest.raises(kind, match=message):
            load_policy(tmp_path / "whole", **keywords)


def test_a_schedule_reaches_only_the_policies_that_explore_by_it():
    env = make_env(ScriptedWorld, 50, groups=APART)
    learner = small(env.groups["a"], DQNPolicy)
    team = Team(env, {"a": learner, "b": Frozen(learner, deterministic=True)})
    steps = epsilon_greedy(1, 1, env_steps=1), collector(team, env, steps=1)
    action = run_middleware(chain(*steps)).trajectories.action
    assert (len(action.a.unique()), len(action.b.unique())) == (2, 1)
    with pytest.raises(ConfigError, match="no policy of the team explores by 'epsilon'"):
        policy_for(env, PPOPolicy).collect(env.obs, epsilon=0.1)


def test_a_copy_does_not_explore_in_step_with_its_original():
    env = make_env(ScriptedWorld, 200, groups=APART)
    policy = small(env.groups["a"])
    team = Team(env, {"a": policy, "b": Frozen(policy)})
    with team.evaluating(0):
        evaluated, _ = team.collect(env.obs)
    for action in (evaluated, team.collect(env.obs)[0]):
        assert 0.35 < (action["a"] == action["b"]).mean() < 0.65


def test_an_agent_that_joins_has_no_memory():
    env = make_env(partial(ScriptedWorld, {"a": (0.0,) * 3, "b": (None, None, 0.0)}))
    team = policy_for(env, PPOPolicy, lstm_size=4, **RAW)
    state = run_middleware(collector(team, env, steps=3)).trajectories.inference_output.state
    assert state[2, 0].any() and not state[2, 1].any()


def test_act_plays_a_bare_world_as_collect_does_without_its_state():
    env = make_env(BAZAAR, agent_index=True, world_state=True)
    team = policy_for(env, PPOPolicy, lstm_size=4, hidden_sizes=(8,))
    for policy in team.policies.values():
        for weight in policy.parameters():
            nn.init.normal_(weight, generator=torch.Generator().manual_seed(weight.numel()))
    played = evaluator(team, env, episodes=1)
    world = Bazaar()
    for _ in range(2):
        (obs, infos), totals = world.reset(seed=episode_seed(0, 0, 0)), {}
        team.reset()
        while world.agents:
            actions = team.act({x: obs[x] for x in world.agents}, infos=infos)
            obs, rewards, _, _, infos = world.step(actions)
            totals |= {x: totals.get(x, 0) + reward for x, reward in rewards.items()}
        ctx = run_middleware(played)
        assert np.mean([*totals.values()]) == pytest.approx(ctx.eval_value)
    assert ctx.eval_output.successes.tolist() == [True]
    with pytest.raises(ConfigError, match=r"team\['buyer'\].act"):
        team.act(np.zeros(2))


def test_a_wrong_team_is_refused_by_name():
    env = make_env(BAZAAR)
    buyer, seller = (small(group) for group in env.groups.values())
    team = Team(env, {"buyer": buyer, "seller": seller})
    apart = make_env(ScriptedWorld, groups=APART)
    for build, message in [
        (lambda: Team(env, {"buyer": buyer}), "needs a policy for seller"),
        (lambda: Team(env, {"buyer": buyer, "seler": seller}), "did you mean 'seller'"),
        (lambda: Team(env, {"buyer": seller, "seller": seller}), "buyer's policy's observation"),
        (lambda: Team(env, {"buyer": PPOPolicy, "seller": seller}), "buyer needs a policy, or a"),
        (lambda: Team(make_env("CartPole-v1"), {}), "for several agents"),
        (
            lambda: Team(apart, dict.fromkeys("ab", small(apart.groups["a"], lstm_size=2))),
            "recurrent",
        ),
        (lambda: collector(buyer, env, steps=1), "each needs a policy of its own"),
        (lambda: collector(team, apart, steps=1), "is for the groups"),
        (lambda: collector(team, env, episodes=1), "by steps="),
        (lambda: gae_estimator(team), "as PPO has, not Team"),
        (lambda: for_group(team, "all"), "no group 'all'"),
        (lambda: policy_for(make_env(BAZAAR, world_state=True), DQNPolicy), "only for a critic"),
    ]:
        with pytest.raises(ConfigError, match=message):
            build()
    with pytest.raises(WiringError, match="reads trajectories"):
        Task(OnlineRLContext()).use(for_group(team, "buyer", *updates(buyer))).check()


def test_unlike_actions_make_unlike_groups():
    env = make_env(partial(ScriptedWorld, action_spaces={"agent_1": spaces.Box(-1, 1, (2,))}))
    team = policy_for(env, PPOPolicy)
    run_middleware(chain(collector(team, env, steps=3), *for_each_group(team, updates)))
    assert [*team] == ["agent_0", "agent_1"]
    assert [x.progress.updates for x in team.policies.values()] == [1, 1]
