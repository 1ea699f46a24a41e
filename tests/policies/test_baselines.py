"""Rainbow, PQN, TQC, CrossQ, IQL and TD3+BC: known answers, probes, export and simulators."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import nn
from torch.testing import assert_close

from rlweave import OnlineRLContext
from rlweave.framework import ConfigError, StateError, as_batch
from rlweave.middleware import gae_estimator
from rlweave.policies import (
    CrossQPolicy,
    IQLPolicy,
    PQNPolicy,
    RainbowPolicy,
    TD3BCPolicy,
    TQCPolicy,
)
from rlweave.testing import check_policy
from tests.policies.cases import NEEDS_ACCEL, RAW
from tests.policies.test_export import LOPSIDED, OFFSET, compare, exported, make

T, LINE, PUSH = torch.tensor, Box(-9, 9, (1,)), Box(-1, 1, (1,))
SLOW = pytest.mark.slow
KINDS = {
    "rainbow": (partial(RainbowPolicy, atoms=4), OFFSET),
    "c51": (partial(RainbowPolicy, atoms=11, support=(-2, 3)), OFFSET),
    "pqn": (PQNPolicy, OFFSET),
    "tqc": (partial(TQCPolicy, quantiles=5), LOPSIDED),
    "crossq": (partial(CrossQPolicy, critic_hidden_sizes=(16,), renorm_warm_up=2), LOPSIDED),
    "iql": (IQLPolicy, Tuple([OFFSET, LOPSIDED])),
    "td3-bc": (TD3BCPolicy, LOPSIDED),
}


def constant(inputs, values):
    layer = nn.Linear(inputs, len(values))
    layer.weight.data.zero_()
    layer.bias.data.copy_(T(values))
    return layer


def rows(action, reward, terminated=False, obs=0.0, **more):
    count = len(action)
    seen, ends = torch.zeros(count, 1) + T(obs), torch.full((count,), terminated)
    batch = {"obs": seen, "next_obs": seen, "action": action, "terminated": ends}
    return batch | {"reward": torch.zeros(count) + reward, **more}


def random_batch(policy, count=8):
    def leaves(codec):
        codec.space.seed(0)
        drawn = [codec.read(codec.space.sample()) for _ in range(count)]
        return codec.to_tree([np.stack(leaf) for leaf in zip(*drawn, strict=True)])

    obs, numbers = leaves(policy.observations), np.linspace(-1, 1, count, dtype=np.float32)
    batch = {"obs": obs, "next_obs": obs, "action": leaves(policy.actions), "reward": numbers}
    return as_batch(batch | {"returns": numbers.copy(), "terminated": numbers > 0.5})


@pytest.mark.parametrize("double", [True, False])
def test_rainbow_targets_the_best_legal_action(double):
    critic = constant(1, [0.0, 2.0, 10.0, 10.0, 3.0, 5.0])
    plain = {"atoms": 2, "dueling": False, "noisy": False, "gamma": 0.5, "double": double, **RAW}
    policy = RainbowPolicy(LINE, Discrete(3), critic=critic, **plain)
    policy.target.network.head.layers[0].bias.data[:2] += 4  # the target prefers the first
    output = policy.learn(rows(T([0]), 1.0, next_action_mask=T([[True, False, True]])))
    # From the quantiles 0 and 2, to the targets 2.5 and 3.5, or 3 and 4.
    wanted = 0.25 * (2 + 3) + 0.75 * (0.125 + 1) if double else 0.25 * 6 + 0.75 * 2
    assert_close(output.priority, T([wanted / 2]))


def test_rainbow_on_a_support_has_the_divergence_as_its_loss_and_logs_what_is_cut_off():
    plain = {"atoms": 3, "support": (0, 2), "dueling": False, "noisy": False, "gamma": 1.0}
    policy = RainbowPolicy(LINE, Discrete(1), critic=constant(1, [0.0] * 3), **plain)
    output = policy.learn(rows(T([0]), 1.0, weight=T([0.5])))
    assert_close(output.priority, T([2 / 3]) * np.log(2))  # of [0, ⅓, ⅔] from the uniform
    assert_close([output.loss, output.outside_support], [output.priority[0] / 2, T(1 / 3)])
    other = RainbowPolicy(LINE, Discrete(1), critic=nn.Linear(1, 3), **plain | {"support": (0, 9)})
    with pytest.raises(StateError, match="support"):
        other.copy_from(policy)


@pytest.mark.parametrize("critic", [None, partial(constant, 1, [0.0] * 4)], ids=["stock", "own"])
def test_rainbow_explores_by_its_noise_alone_and_learns_that_noise(critic):
    policy = RainbowPolicy(LINE, Discrete(3), critic=critic and critic(), atoms=1, **RAW)
    assert len(policy.collect(torch.ones(200, 1))[0].unique()) == 3
    assert len(policy.collect(torch.ones(200, 1), deterministic=True)[0].unique()) == 1
    before = (deviation := policy.critic.head.layers[-1].weight_std).clone()
    policy.learn(rows(T([0, 1]), 1.0, obs=1.0))
    assert not torch.equal(before, deviation)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (RainbowPolicy, {"support": (1, 0)}, "lowest return, then the highest"),
        (RainbowPolicy, {"support": (0, 1), "atoms": 1}, "two atoms"),
        (TQCPolicy, {"quantiles": 2}, "leaves no target"),
        (CrossQPolicy, {"tau": 0.1}, "unknown option 'tau'"),
        (IQLPolicy, {"q_functions": nn.Linear(2, 1)}, "a pair"),
    ],
)
def test_options_that_cannot_work_are_refused(kind, options, words):
    with pytest.raises(ConfigError, match=words):
        kind(LINE, PUSH, **options)


def test_pqn_has_the_returns_of_q_lambda():
    critic = nn.Linear(1, 2, bias=False)
    critic.weight.data.copy_(T([[1.0], [2.0]]))
    policy, ctx = PQNPolicy(LINE, Discrete(2), critic=critic, gamma=0.5, **RAW), OnlineRLContext()
    masks = T([[True, True], [True, True], [True, False], [True, True]])
    steps = {
        "obs": T([[1.0], [2.0], [3.0]]),
        "next_obs": T([[2.0], [3.0], [4.0]]),
        "action_mask": masks[:-1],
        "next_action_mask": masks[1:],
        "reward": torch.ones(3),
        "terminated": torch.zeros(3, dtype=torch.bool),
        "truncated": T([False, False, True]),
    }
    ctx.trajectories = as_batch({name: x[:, None] for name, x in steps.items()})
    gae_estimator(policy, gae_lambda=0.25)(ctx)
    # G = r + γ·(λ·G' + (1 − λ)·max Q'), where the best legal Q' is 4, 3 and 8.
    second = 1 + 0.5 * (0.25 * 5 + 0.75 * 3)
    assert ctx.trajectories.returns[:, 0].tolist() == [1 + 0.5 * (0.25 * second + 3), second, 5]


def test_tqc_drops_the_highest_of_both_critics_together():
    critics = constant(2, [0.0, 2.0]), constant(2, [50.0, 90.0])
    plain = {"temperature": 0.0, "learn_temperature": False, "learning_rate": 0.0, "gamma": 0.5}
    policy = TQCPolicy(LINE, PUSH, critic=critics, quantiles=2, dropped_quantiles=1, **plain, **RAW)
    output = policy.learn(rows(T([[0.0]]), 1.0))  # so the targets are 1 and 2
    first, second = 0.25 * (0.5 + 1.5) + 0.25 * 0.5, 0.75 * (48.5 + 47.5) + 0.25 * (88.5 + 87.5)
    assert_close([output.critic_loss, output.actor_loss], [T((first + second) / 8), T(-35.5)])


def test_crossq_normalises_both_halves_together_and_only_in_the_critics_pass():
    policy = CrossQPolicy(LINE, PUSH, critic_hidden_sizes=(8,), renorm_momentum=1.0, **RAW)
    batch = rows(torch.zeros(4, 1), 0.0, obs=1.0, next_obs=torch.full((4, 1), 5.0))
    outputs = [policy.learn(batch) for _ in range(6)]
    assert ["actor_loss" in output for output in outputs] == [False, False, True] * 2
    critic, actor = policy.critic.first[0], policy.actor[1][0]
    assert (critic.running_mean[0], critic.passes) == (3, 6)
    assert (actor.running_mean[0], actor.passes) == (1, 2)
    assert not any("target" in name for name in policy.weights())


def test_crossq_has_its_own_beta_only_where_that_applies():
    def settings(**options):
        policy = CrossQPolicy(LINE, PUSH, critic_hidden_sizes=(8,), **options)
        return policy.critic_optimizer.param_groups[0].get("betas")

    assert settings() == settings(optimizer="adamw") == (0.5, 0.999)
    assert settings(betas=(0.8, 0.9)) == (0.8, 0.9)
    assert settings(optimizer="sgd") is settings(optimizer=lambda p: torch.optim.SGD(p)) is None


def test_iql_has_these_losses_on_constant_networks():
    parts = {"actor": constant(1, [0.0, 0.0]), "critic": constant(1, [1.0])}
    parts["q_functions"] = constant(3, [2.0]), constant(3, [3.0])
    for cap, favour in ((100, np.exp(3)), (5, 5)):
        options = {"gamma": 0.5, "reward_scale": 4, "max_weight": cap, "beta": 3}
        policy = IQLPolicy(LINE, Discrete(2), **parts, **options)
        losses = {name: x.item() for name, x in policy.losses(rows(T([1]), 1.0)).items()}
        wanted = {"q_loss": 2.5**2 + 1.5**2, "value_loss": 0.7, "actor_loss": favour * np.log(2)}
        assert losses == pytest.approx(wanted)


def test_td3_bc_weighs_q_by_its_size():
    for size in (1.0, -1000.0):
        parts = {"actor": constant(1, [0.0]), "critic": constant(2, [size])}
        losses = TD3BCPolicy(LINE, PUSH, **parts).losses(rows(T([[0.5]]), 0.0))
        assert losses["actor_loss"].item() == pytest.approx(0.25 - 2.5 * np.sign(size))


@pytest.mark.parametrize("name", ["iql", "iql-discrete", "td3-bc"])
def test_an_offline_learner_prefers_the_better_action_to_the_usual_one(name):
    kind = TD3BCPolicy if name == "td3-bc" else IQLPolicy
    space = MultiDiscrete([2, 3]) if name == "iql-discrete" else PUSH
    policy = kind(LINE, space, hidden_sizes=(16,), learning_rate=0.01, tau=0.2)
    is_good = torch.arange(16) < 4
    action = is_good[:, None] * T([1, 2]) if space != PUSH else is_good.float()[:, None] - 0.5
    policy.fit_normalizer((batch := rows(action, 2.0 * is_good, terminated=True))["obs"])
    for _ in range(150):
        policy.learn(batch)
    assert (policy.act([0.0]) > 0.3).all()  # a clone would take −0.25, or 0


@pytest.mark.parametrize("name", KINDS)
def test_it_learns_from_nested_pictures_and_exports(name, tmp_path):
    seen = Dict(picture=Box(0, 255, (3, 32, 32), np.uint8), rest=Tuple([LINE, Discrete(3)]))
    policy = make(KINDS[name][0], seen, KINDS[name][1], precision="bfloat16", learning_rate=1e-5)
    before = [x.clone() for x in policy.parameters() if x.dim() == 4 and x.requires_grad]
    for _ in range(3):
        policy.learn(random_batch(policy))
    after = [x for x in policy.parameters() if x.dim() == 4 and x.requires_grad]
    assert before and not any(map(torch.equal, before, after))
    policy = make(KINDS[name][0], Dict(a=Box(-3, 3, (3,)), b=Discrete(3)), KINDS[name][1])
    policy.learn(random_batch(policy))
    compare(policy, exported(policy, tmp_path))


@pytest.mark.parametrize("has_format", [False, True])
@pytest.mark.filterwarnings("ignore:.*no bfloat16")
def test_layers_that_an_algorithm_builds_itself_use_bfloat16_only_where_it_exists(
    has_format, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_format})
    wide = partial(CrossQPolicy, LINE, PUSH, hidden_sizes=(8,), critic_hidden_sizes=(16, 16))
    full, half = wide(), wide(precision="bfloat16")
    losses = [policy.learn(random_batch(full)).critic_loss for policy in (full, half)]
    assert (losses[0] != losses[1]) == has_format


@SLOW
@NEEDS_ACCEL
@pytest.mark.parametrize("name", KINDS)
def test_a_compiled_update_is_the_eager_one_and_is_replayed(name):
    kind, actions = KINDS[name]
    eager, compiled = (kind(LINE, actions, hidden_sizes=(16,), compile=x) for x in (False, True))
    for count in range(9):
        batch = random_batch(eager)
        batch.reward += count
        assert_close(dict(compiled.learn(batch)), dict(eager.learn(batch)), rtol=2e-3, atol=2e-4)
    assert compiled.paths()["update"] == "compiled, and called directly"


@SLOW
@pytest.mark.parametrize("name", ["rainbow", "c51", "pqn", "tqc", "crossq"])
def test_it_passes_the_probes(name):
    soft = {"temperature": 0.01, "learn_temperature": False}
    own = {
        "rainbow": {"target_period": 10},
        "c51": {"target_period": 10, "support": (-2, 12), "atoms": 29},
        "tqc": soft | {"tau": 0.1, "dropped_quantiles": 0},
        "crossq": soft | {"renorm_warm_up": 10_000},
    }
    options = {"hidden_sizes": (32,), "learning_rate": 3e-3, "gamma": 0.8, **own.get(name, {})}
    assert check_policy(partial(KINDS[name][0], **options)).passed
