"""What the manager makes of a world, number by number."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_v3
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import parallel_to_aec

from rlweave import OnlineRLContext, chain
from rlweave.data import ReplayBuffer
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, RlweaveWarning
from rlweave.middleware import (
    collector,
    data_pusher,
    epochs,
    evaluator,
    gae_estimator,
    trainer,
)
from rlweave.policies import PPOPolicy
from rlweave.testing import WORLD_PROBES, FakePolicy, ScriptedWorld, run_middleware
from tests.agents.worlds import BAZAAR, Bazaar
from tests.runs import differences

SCRIPT = {"early": (1.0,), "late": (None, None, 4.0), "whole": (2.0, 2.0, 2.0)}
world = partial(ScriptedWorld, SCRIPT, truncated=["whole"])


def columns(ctx, name):
    return ctx.arrays("trajectories")[name].T.tolist()


def play(env, steps):
    return [env.step(env.random_action()).transition for _ in range(steps)]


@pytest.mark.filterwarnings("ignore:No agents present")
@pytest.mark.parametrize("kind", [world, *WORLD_PROBES])
def test_the_shipped_worlds_pass_pettingzoos_own_test(kind):
    env = kind()
    env.__class__ = type("Typed", (type(env), ParallelEnv), {})
    assert parallel_api_test(env, num_cycles=10) is None


def test_each_agent_has_its_own_episode_inside_the_worlds():
    env = make_env(world)
    ctx = run_middleware(collector(FakePolicy(), env, steps=4))
    assert (env.num_envs, env.num_worlds, ctx.env_step, ctx.env_episode) == (3, 1, 4, 1)
    assert columns(ctx, "valid") == [[1, 0, 0, 1], [0, 0, 1, 0], [1, 1, 1, 1]]
    assert columns(ctx, "reward") == [[1, 0, 0, 1], [0, 0, 4, 0], [2, 2, 2, 2]]
    assert columns(ctx, "terminated") == [[1, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0]]
    assert columns(ctx, "truncated") == [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    assert columns(ctx, "episode_step") == [[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 2, 0]]
    data = ctx.arrays("trajectories")
    assert data["next_obs"][2, 2].tolist() == [2, 3]  # its last one, and not the next episode's
    assert data["obs"][2, 1].tolist() == [1, 2]
    assert len(set(data["episode_id"][data["valid"]])) == 5
    summary = ctx.metrics.summary()
    assert summary["episode/return"].mean == pytest.approx((1 + 4 + 6) / 3)
    assert summary["episode/length"].mean == 3
    assert [[*x] for x in env.call("actions")[0]] == [
        ["early", "whole"],
        ["whole"],
        ["late", "whole"],
        ["early", "whole"],
    ]


def test_advantages_bootstrap_only_the_agent_that_was_truncated():
    policy = FakePolicy(value=10.0, gamma=0.5)
    steps = collector(policy, make_env(world), steps=3), gae_estimator(policy, gae_lambda=1)
    ctx = run_middleware(chain(*steps))
    returns = np.where(columns(ctx, "valid"), columns(ctx, "returns"), 0)
    assert returns.tolist() == [[1, 0, 0], [0, 0, 4], [4.75, 5.5, 7]]


def test_an_absent_agent_reaches_no_loss_buffer_or_normaliser():
    env, buffer, learner = make_env(world, 2), ReplayBuffer(99, n_step=2), FakePolicy()
    policy = PPOPolicy(env.observation_space, env.action_space, normalize_observations=True)
    steps = collector(policy, env, steps=3), data_pusher(buffer)
    run_middleware(chain(*steps, epochs(trainer(learner), batch_size=99)))
    real = [[0, 0], [1, 2], [2, 0], [2, 1], [2, 2]]
    assert sorted(learner.batches[0].obs.tolist()) == sorted(2 * real)
    stored = buffer[:]
    assert sorted(stored.obs.tolist()) == sorted(2 * real)
    assert sorted(stored.reward.sum(1).tolist()) == sorted(2 * [1, 4, 4, 4, 2])
    ((_, normalizer),) = policy.prepare.normalizers()
    assert normalizer.moments.count == 10
    np.testing.assert_allclose(normalizer.moments.mean, np.mean(real, 0))


def test_a_new_normaliser_is_centred_on_agents_that_are_there():
    env = make_env(partial(ScriptedWorld, {"a": (None, 1.0), "b": (None, 1.0), "c": (1.0, 1.0)}))
    assert env.obs.mean(0).tolist() == [2, 0]


def test_an_agent_that_never_appears_is_not_in_the_mean():
    env = make_env(partial(ScriptedWorld, {"a": (3.0,), "b": ()}), 2, groups={"ghost": "b"})
    team = FakePolicy()
    team.collect = lambda obs, **_: ({"a": np.zeros(2, int), "ghost": np.zeros(2, int)}, None)
    evaluator(team, env, episodes=3)(ctx := OnlineRLContext())
    assert (ctx.eval_value, ctx.eval_output.returns.tolist()) == (3, [3, 3, 3])
    assert "a/eval/return" in ctx.metrics and "ghost/eval/return" not in ctx.metrics


def test_an_evaluation_that_is_cut_off_has_the_mean_so_far():
    with pytest.warns(RlweaveWarning, match="cut off"):
        evaluator(FakePolicy(), make_env(world), max_episode_steps=2)(ctx := OnlineRLContext())
    assert ctx.eval_value == (1 + 4) / 2


@pytest.mark.parametrize(
    ("team", "first"), [(None, [1, 3, 8]), ("group", [2, 2, 8]), ("all", [4, 4, 4])]
)
def test_a_team_reward_is_learned_from_and_never_scored(team, first):
    script = {"red_0": (1.0, 5.0), "red_1": (3.0,), "blue": (8.0, 5.0)}
    env = make_env(partial(ScriptedWorld, script), groups={"red": "red_*"}, team_reward=team)
    assert env.step(env.random_action()).transition["reward"].tolist() == first
    last = env.step(env.random_action())
    assert last.transition["reward"].tolist() == [5, 0, 5]
    assert differences(last.group_returns, {"red": np.array([4.5]), "blue": np.array([13])}) == []


def test_one_number_is_the_reward_of_all():
    class Shared(ScriptedWorld):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, 7, *rest

    assert [x["reward"].tolist() for x in play(make_env(Shared), 3)] == [[7, 7], [7, 7], [7, 0]]


@pytest.mark.parametrize(
    ("given", "groups"),
    [
        (None, {"buyer": ("buyer_0", "buyer_1", "buyer_2"), "seller": ("seller",)}),
        (
            {"x": "buyer_[01]"},
            {"x": ("buyer_0", "buyer_1"), "seller": ("seller",), "buyer": ("buyer_2",)},
        ),
        (
            {"buyer": "buyer_2, buyer_1"},
            {"buyer": ("buyer_1", "buyer_2"), "buyer_0": ("buyer_0",), "seller": ("seller",)},
        ),
    ],
)
def test_groups(given, groups):
    assert {k: x.agents for k, x in make_env(Bazaar, groups=given).groups.items()} == groups


@pytest.mark.parametrize(
    ("env", "keywords", "message"),
    [
        (BAZAAR, {"groups": {"a": "*"}}, "buyer_0 and seller cannot share"),
        (
            BAZAAR,
            {"groups": {"a": "buyer_*", "b": ["buyer_1"]}},
            "buyer_1 is in the groups a and b",
        ),
        (BAZAAR, {"groups": {"a": "seler"}}, "did you mean 'seller'"),
        (BAZAAR, {"groups": {"../a": "seller"}}, "only letters"),
        (BAZAAR, {"groups": {"a": []}}, "is empty"),
        (BAZAAR, {"team_reward": True}, "choose from group, all"),
        (BAZAAR, {"vector": "native"}, "no vector version"),
        ("CartPole-v1", {"agent_index": True}, "agent_index is for several agents"),
        ("pettingzoo/mpe2", {}, "mpe2 has no parallel_env"),
        ("pettingzoo/mpe2/simple_v3", {}, "takes a module's name"),
        ("pettingzoo/mpe2.simple_spread_v9", {}, "did you mean pettingzoo/mpe2.simple_spread_v4"),
        ("mpe2.simple_spread_v4", {}, "pettingzoo/mpe2.simple_spread_v4"),
    ],
)
def test_what_cannot_be_built_says_why(env, keywords, message):
    with pytest.raises(ConfigError, match=message):
        make_env(env, **keywords)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out[3].update(whole=False), "whole left `agents` though it was neither"),
        (lambda out: out[0].pop("whole"), "whole has no observation"),
        (lambda out: out[1].pop("late"), "late has no reward"),
        (lambda out: out[1].update(late=np.nan), "the reward of late is nan"),
        (lambda out: out[2].update(late="yes"), "terminated of late is 'yes'"),
        (lambda out: out[0].update(late=np.zeros(3)), r"for late, obs has shape \(3,\)"),
    ],
)
def test_a_world_that_breaks_the_api_is_told_how(spoil, message):
    class Broken(ScriptedWorld):
        def step(self, actions):
            out = super().step(actions)
            self.agents or spoil(out)
            return out

    with pytest.raises(EnvError, match=message):
        play(make_env(partial(Broken, SCRIPT, truncated=["whole"])), 3)


def test_a_terminated_agent_needs_no_last_observation():
    class Terse(ScriptedWorld):
        def step(self, actions):
            obs, *rest = super().step(actions)
            return {agent: obs[agent] for agent in self.agents}, *rest

    assert play(make_env(Terse), 3)[-1]["terminated"].tolist() == [True, False]


def test_a_turn_based_form_of_a_parallel_world_plays_the_same():
    one, other = (play(make_env(x, 2), 30) for x in (simple_v3.env, simple_v3.parallel_env))
    assert differences(one, other) == []
    assert make_env(lambda: parallel_to_aec(simple_v3.parallel_env())).num_envs == 1


def test_masks_come_from_either_place_and_random_actions_obey_them():
    env = make_env(BAZAAR, 3)
    for step in play(env, 30):  # the world refuses an illegal action
        assert {k: x.shape for k, x in step["action_mask"].items()} == {
            "buyer": (9, 3),
            "seller": (3, 4),
        }
        assert (step["action_mask"]["buyer"].sum(1)[step["valid"][:9]] == 2).all()
    assert (env.action_mask["seller"] == env.obs["seller"]["action_mask"]).all()
    assert make_env(BAZAAR, mask_key=None).action_mask is None
    with pytest.raises(ConfigError, match="check its spelling"):
        make_env(BAZAAR, mask_key="mask").reset()


def test_a_group_that_joins_late_keeps_its_masks():
    env = make_env(BAZAAR, groups={"late": "buyer_2"})
    masks = [step["action_mask"]["late"][0] for step in play(env, 30) if step["valid"][0]]
    assert masks and all(mask.sum() == 2 for mask in masks)


def test_the_index_and_the_state_are_added_to_what_an_agent_sees():
    class Stateful(ScriptedWorld):
        def state(self):
            return np.array([7.0, self._steps])

    env = make_env(Stateful, 2, agent_index=True, world_state=True)
    play(env, 1)
    assert env.obs["agent_index"].tolist() == [0, 1, 0, 1]
    assert env.obs["observation"].tolist() == [[0, 1], [1, 1]] * 2
    assert env.obs["world_state"].tolist() == [[7, 1]] * 4
    policy = PPOPolicy(env.observation_space, env.action_space)
    assert policy.options.actor_keys == ("observation", "agent_index")
    assert "world_state" in policy.options.critic_keys


def test_without_a_state_the_critic_sees_every_agent():
    env = make_env(world, world_state=True)
    state = env.obs["world_state"]
    assert state["obs"]["agents"][0].tolist() == [[0, 0], [0, 0], [2, 0]]
    assert state["present"].tolist() == [[1, 0, 1]] * 3
    # What a truncated agent bootstraps from must look like a world that goes on.
    assert play(env, 3)[-1]["next_obs"]["world_state"]["present"][2].tolist() == [0, 0, 1]


def test_any_space_arrives_as_it_was_chosen():
    kind = spaces.Dict(
        z=spaces.MultiDiscrete([3, 4], start=[1, -2], dtype=np.int32),
        a=spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.MultiBinary(3)]),
    )
    env = make_env(partial(ScriptedWorld, action_spaces={"agent_0": kind, "agent_1": kind}), 2)
    env.step(action := env.random_action())
    given = env.call("actions")[1][0]["agent_1"]
    assert kind.contains(given)
    assert given["z"].tolist() == action["z"][3].tolist()
    assert given["a"][0].tolist() == action["a"]["0"][3].tolist()


def test_workers_give_the_same_steps():
    keywords = {"seed": 3, "world_state": True, "agent_index": True}
    with make_env(BAZAAR, 3, workers=2, **keywords) as env:
        assert differences(play(env, 20), play(make_env(BAZAAR, 3, **keywords), 20)) == []


def test_a_new_seed_reaches_the_worlds_as_for_a_second_learner():
    env = make_env(BAZAAR)
    env.seed = 5
    assert differences(env.obs, make_env(BAZAAR, seed=5).obs) == []
    assert differences(env.obs, make_env(BAZAAR).obs)


def test_a_failed_worker_truncates_its_agents(tmp_path):
    (file := tmp_path / "crash").touch()
    keywords = {"env_kwargs": {"crash_file": str(file)}, "workers": 1, "restart": True}
    with make_env(BAZAAR, **keywords) as env, pytest.warns(RlweaveWarning, match="fell over"):
        *_, failed, after = play(env, 4)
    assert not failed["valid"].any() and failed["truncated"][3]
    assert after["valid"].tolist() == [1, 0, 0, 1] and not after["episode_step"].any()


@pytest.mark.parametrize("saves_itself", [False, True])
def test_a_saved_manager_goes_on_exactly(saves_itself):
    class Saving(Bazaar):
        def state_dict(self):
            names = ("agents", "_waiting", "_day", "_masks")
            return {name: getattr(self, name) for name in names} | {
                "rng": self._rng.bit_generator.state
            }

        def load_state_dict(self, state):
            self._rng.bit_generator.state = state.pop("rng")
            vars(self).update(state)

    kind, limit = (Saving, 1) if saves_itself else (Bazaar, 99)
    first, second = (make_env(kind, 2, replay_limit=limit) for _ in range(2))
    play(first, 9)
    first.set_parameters(price=3.0)
    play(first, 2)
    second.load_state_dict(first.state_dict())
    assert differences(play(first, 20), play(second, 20)) == []
    assert second.call("price") == [3, 3]


def test_a_parameter_reaches_an_environment_under_its_wrappers():
    env = make_env("pettingzoo/mpe2.simple_v3")
    env.set_parameters(max_cycles=2)
    assert [x["truncated"].item() for x in play(env, 3)] == [False, True, False]


def test_what_a_world_samples_from_its_spaces_follows_the_seed():
    class Noisy(ScriptedWorld):
        def observation(self, agent, step):
            return self.observation_space(agent).sample()

    assert differences(play(make_env(Noisy, 2), 5), play(make_env(Noisy, 2), 5)) == []


def test_each_agents_info_is_kept_and_logged():
    step = collector(FakePolicy(), make_env(world), steps=3, info_keys=["step"], log_info=["step"])
    ctx = run_middleware(step)
    assert ctx.trajectories.info.step[:, 2].tolist() == [1, 2, 3]
    summary = ctx.metrics.summary()
    assert (summary["info/step"].n, summary["final_info/step"].mean) == (5, pytest.approx(7 / 3))
