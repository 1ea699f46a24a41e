"""Each simulator is taken as it comes, and a wrong one is refused by name."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlweave import OnlineRLContext
from rlweave.envs import make_env
from rlweave.framework import ConfigError, EnvError, NonFiniteError, RlweaveWarning
from rlweave.framework.batch import as_dict
from rlweave.framework.tree import first_leaf, flatten
from rlweave.middleware import collector, evaluator
from rlweave.policies import DQNPolicy, PPOPolicy, SACPolicy
from tests.tensor import fakes, packages
from tests.tensor.fakes import Counter
from tests.tensor.pipelines import build

pytestmark = pytest.mark.usefixtures("jax")

# Whether each gives last observations, and its actor's group.
SIMULATORS = {
    "Isaac Lab": (packages.isaac_lab, True, "policy"),
    "Isaac Lab, no final_obs": (partial(packages.isaac_lab, keeps_last=False), False, "policy"),
    "mjlab": (packages.Mjlab, False, "actor"),
    "mjlab, reset by us": (partial(packages.Mjlab, auto_reset=False), True, "actor"),
    "ManiSkill": (packages.ManiSkill, True, None),
    "Playground": (packages.Playground, False, "state"),
    "rsl_rl's wrapper": (packages.RslRlWrapper, False, "actor"),
    "rsl_rl": (packages.VecEnv, False, None),
}


def manager(factory, num_envs=2, **options):
    return make_env(factory, num_envs, vector="tensor", **options)


def policy_for(env, kind=PPOPolicy, **options):
    return kind(env.observation_space, env.action_space, hidden_sizes=(8,), **options)


def collect(env, steps=6, kind=PPOPolicy, **options):
    collector(policy_for(env, kind), env, steps=steps, **options)(ctx := OnlineRLContext())
    return ctx


@pytest.mark.parametrize("name", SIMULATORS)
def test_every_convention_gives_the_same_transitions(name):
    factory, has_last, _ = SIMULATORS[name]
    env = manager(factory, env_kwargs={"lengths": (2, 3)})
    with env.scoring():  # so that all begin at the age 0
        ctx = collect(env)
    data = as_dict(ctx.trajectories)
    assert data["episode_step"].T.tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 0, 1, 2]]
    assert data["terminated"].T.tolist() == [[False, name != "ManiSkill"] * 3, [False] * 6]
    assert data["truncated"].T.tolist() == [
        [False, name == "ManiSkill"] * 3,
        [False, False, True] * 2,
    ]
    ended = data["terminated"] | data["truncated"]
    assert torch.equal(data["valid"], ~data["truncated"] | has_last)
    for obs, reached in zip(*(flatten(data[x]).values() for x in ("obs", "next_obs")), strict=True):
        assert torch.equal(obs[..., 0], data["episode_step"].float())
        assert torch.equal(reached[..., 0], obs[..., 0] + (~ended | has_last))  # never a reset's 0
    assert len(data["episode_id"].unique()) == ctx.env_episode == 5
    returns = ctx.metrics.summary()["episode/return"]
    assert (ctx.env_step, returns.min, returns.max, returns.mean) == (12, 2, 3, pytest.approx(2.4))


@pytest.mark.parametrize("name", SIMULATORS)
def test_each_trains_and_is_scored_and_its_actor_needs_only_its_own_group(name):
    factory, _, group = SIMULATORS[name]
    for algorithm in ("ppo", "sac"):
        run = build(algorithm, manager(factory, action_bound=1.0))
        scored = manager(factory, env_kwargs={"lengths": (2, 7)}, action_bound=1.0)
        run.task.use(evaluator(run.policy, scored, episodes=4)).run(max_iterations=2)
        assert run.ctx.eval_output.returns.tolist() == [2, 7, 2, 7]
        assert run.policy.options.actor_keys == ((group,) if group else ())
        obs = np.zeros(1, np.float32)
        assert run.policy.act(obs if name == "ManiSkill" else {group or "policy": obs}).shape == (
            1,
        )


def test_info_comes_from_the_episode_that_ended():
    with pytest.warns(RlweaveWarning, match="no 'cost'.*has had: .*success"):
        ctx = collect(
            manager(packages.ManiSkill), 30, info_keys=["success"], log_info=["success", "cost"]
        )
    assert torch.equal(ctx.trajectories.info.success[:, 0].bool(), ctx.trajectories.truncated[:, 0])
    summary = ctx.metrics.summary()
    assert (summary["final_info/success"].n, summary["final_info/success"].mean) == (20, 0.5)
    assert summary["info/success"].mean == pytest.approx(1 / 6)
    env = manager(packages.ManiSkill)
    evaluator(policy_for(env), env, episodes=2)(ctx)
    assert ctx.eval_output.successes.tolist() == [True, False]


def test_a_simulator_may_change_the_action_that_it_is_given():
    env = manager(packages.isaac_lab)
    assert env.step(torch.full((2, 1), 5.0)).transition["action"].tolist() == [[5], [5]]
    env = manager(packages.isaac_lab, action_bound=2.0)
    assert env.step(torch.full((2, 1), 5.0)).transition["action"].tolist() == [[2], [2]]


def test_unbounded_actions_are_refused_with_the_way_out():
    with pytest.raises(ConfigError, match=r"unbounded.*action_bound"):
        policy_for(manager(packages.Mjlab), SACPolicy)


class Masked(Counter):
    """Only the action that equals the count's parity is legal, and none in a final state."""

    def __init__(self, num_envs, in_obs):
        super().__init__(num_envs, discrete=True)
        self.in_obs = in_obs
        if in_obs:
            parts = {"count": fakes.box(1), "action_mask": gym.spaces.MultiBinary(2)}
            self.single_observation_space = gym.spaces.Dict(parts)

    def mask(self):
        return (torch.arange(2) == self.steps[:, None] % 2) & (self.steps < 3)[:, None]

    def observe(self):
        count = super().observe()
        return {"count": count, "action_mask": self.mask()} if self.in_obs else count

    def reset(self, *, seed=None):
        return super().reset()[0], {"action_mask": self.mask()}

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"action_mask": self.mask()}


@pytest.mark.parametrize("in_obs", [True, False])
@pytest.mark.parametrize("kind", [PPOPolicy, DQNPolicy])
def test_masks_hold_for_chosen_and_for_random_actions(kind, in_obs):
    env = manager(Masked, env_kwargs={"in_obs": in_obs})
    data = collect(env, 12, kind, random_steps=12 * (kind is DQNPolicy)).trajectories
    assert torch.equal(data.action, data.episode_step % 2)
    assert data.next_action_mask.any(2).all()
    assert torch.equal(data.valid, ~data.truncated | in_obs)  # a target needs the last mask too


def test_random_actions_fill_any_space():
    sim = Counter(4000)
    low, high = np.float32([[-2, 1, -np.inf], [4, np.inf, np.inf]])
    sim.single_action_space = gym.spaces.Dict(
        real=gym.spaces.Box(low, high),
        whole=gym.spaces.Box(0, 2, (1,), np.int32),
        choice=gym.spaces.MultiDiscrete([2, 3], start=[5, 0]),
    )
    env = make_env(sim, vector="tensor")
    action = env.step(env.random_action()).transition["action"]
    assert action["real"].mean(0).tolist() == pytest.approx([1, 1.8, 0], abs=0.1)
    assert (action["whole"].long().ravel().bincount() / 4000).tolist() == pytest.approx(
        [1 / 3] * 3, abs=0.03
    )
    assert action["choice"].float().mean(0).tolist() == pytest.approx([5.5, 1], abs=0.05)
    assert len(env.report().returns) == 0


def spoiled(place, change, at=2):
    class Spoiled(Counter):
        def step(self, action):
            results = list(super().step(action))
            results[place] = change(results[place]) if self.total >= at else results[place]
            return tuple(results)

    return manager(Spoiled, 3)


def with_nan(x):
    return x.index_fill(0, torch.tensor([1]), torch.nan)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[:, 0], r"obs of Spoiled has shape \[3\], but 3 environments need \[3, 1\]"),
        (0, lambda x: x.numpy(), "obs of Spoiled is a ndarray, not a tensor"),
        (0, lambda x: x.to("meta"), "obs of Spoiled is on meta; put it on cpu"),
        (0, lambda x: x.cfloat(), "obs of Spoiled is torch.complex64"),
        (1, lambda x: x[None], r"reward of Spoiled has shape \[1, 3\]"),
        (2, lambda x: False, "terminated of Spoiled is a bool"),
        (3, lambda x: x[:2], r"truncated of Spoiled has shape \[2\]"),
        (
            4,
            lambda x: {"final_obs": x["final_obs"][:1]},
            r"final_obs of Spoiled has shape \[1, 1\]",
        ),
        (4, lambda x: [x], "info of Spoiled is a list"),
        (4, lambda x: 1 / 0, "Spoiled failed .ZeroDivisionError at test_conventions.py"),
    ],
)
def test_a_wrong_form_names_the_field_and_the_simulator(place, change, message):
    with pytest.raises(EnvError, match=message):
        collect(spoiled(place, change))


@pytest.mark.parametrize(
    ("place", "change", "at", "message"),
    [
        (0, with_nan, 2, r"next_obs of environment 1 of Spoiled, at step 1 .*\(env_step 3\)"),
        (0, with_nan, 3, "^obs of environment 1 of Spoiled, at step 0 of its episode"),
        (1, lambda x: x / (torch.arange(3) != 2), 2, "reward of environment 2 .* is not finite"),
        (4, lambda x: {"final_obs": with_nan(x["final_obs"])}, 1, "next_obs of .* 1 .* at step 2"),
    ],
)
def test_a_nan_is_named_at_its_cause_before_anything_learns_from_it(place, change, at, message):
    run = build("ppo", spoiled(place, change, at))
    with pytest.raises(NonFiniteError, match=message):
        run.task.run(max_iterations=1)
    assert run.ctx.train_iter == 0


def test_a_wrong_action_is_named():
    env = manager(Counter, env_kwargs={"discrete": True})
    env.step(torch.tensor([0.5, 0]))
    with pytest.raises(EnvError, match=r"action of environment 0 .* that torch\.int64 cannot"):
        env.report()
    env.step(torch.tensor([0, 2]))
    with pytest.raises(EnvError, match=r"action of environment 1 .* is not in Discrete\(2\)"):
        env.report()
    env = manager(Counter)
    env.step(torch.tensor([[torch.inf], [0]]))
    with pytest.raises(NonFiniteError, match=r"action of environment 0 .* has diverged"):
        env.report()


def changed(**attributes):
    return type("Changed", (Counter,), attributes)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v0", {}, "no bundled tensor version; did you mean 'Pendulum-v1'"),
        ("tests.tensor.packages:Mjlabs", {}, "has no 'Mjlabs'; did you mean 'Mjlab'"),
        ("no_such_module:make", {}, "there is no module 'no_such_module'"),
        (lambda: gym.make("CartPole-v1"), {}, "no batched simulator: it has no num_envs"),
        (lambda: gym.make_vec("CartPole-v1", 2), {}, "must reset in the same step"),
        (changed(auto_reset=False), {}, "ManiSkillVectorEnv"),
        (changed(__module__="mani_skill.envs"), {}, "ManiSkillVectorEnv"),
        (Counter(), {"num_envs": 3}, "already built"),
        (Counter, {"num_envs": 2, "env_kwargs": {"num_envs": 3}}, "take it out of env_kwargs"),
        (Counter, {"wrappers": ["ClipAction"]}, "wrap a simulator in its factory"),
        (Counter, {"workers": 1}, "leave workers at 0"),
        (Counter, {"device": "cuda:99"}, "cannot use the device"),
        (Counter, {"num_envs": 10**12}, "num_envs"),
    ],
)
def test_what_is_no_simulator_is_refused(env, options, message):
    with pytest.raises(ConfigError, match=message):
        make_env(env, vector="tensor", **options)


def test_a_simulator_draws_on_a_random_state_of_its_own():
    class Noisy(Counter):
        def observe(self):
            return torch.rand(self.num_envs, 1)

    def observations(disturb):
        env, other, seen = manager(Noisy), manager(Noisy, seed=1), []
        for _ in range(3):
            seen.append(first_leaf(env.step(torch.zeros(2, 1)).transition["next_obs"]))
            disturb(other)
        return torch.cat(seen)

    outside = torch.get_rng_state()
    alone = observations(lambda other: None)
    assert torch.equal(outside, torch.get_rng_state()) and len(alone.unique()) == 6
    assert torch.equal(alone, observations(lambda other: other.reset()))
