import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlweave.framework import ConfigError, StateError, as_dict, map_leaves
from rlweave.policies import Optimizer, PolicyOptions, Target
from tests.policies.cases import KINDS, RAW, differing, make_batch, make_policy

CPU = torch.device("cpu")


def optimizer_for(*parts, **options):
    return Optimizer(parts, PolicyOptions(**{"learning_rate": 0.01, **options}), CPU)


@pytest.mark.parametrize("clip", [{}, {"max_grad_norm": 0.1}, {"max_grad_value": 0.01}])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.2}),
        (torch.optim.AdamW, {"weight_decay": 0.2}),
        (torch.optim.RAdam, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.RMSprop, {"eps": 1e-5}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_steps_and_gradients_equal_torchs(kind, settings, clip):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    theirs = copy.deepcopy(ours)
    optimizer = optimizer_for(ours, optimizer=kind.__name__.lower(), **settings, **clip)
    known = kind(theirs.parameters(), 0.01, **settings)
    for x in torch.randn(12, 5, 3):  # RAdam turns adaptive at step 6
        ours.zero_grad()
        norm = optimizer.minimize(ours(x).square().sum())
        known.zero_grad()
        theirs(x).square().sum().backward()
        nn.utils.clip_grad_value_(theirs.parameters(), clip.get("max_grad_value", 1e9))
        expected = nn.utils.clip_grad_norm_(theirs.parameters(), clip.get("max_grad_norm", 1e9))
        known.step()
        assert_close(norm, expected)
        assert_close(ours[0].weight.grad, theirs[0].weight.grad)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_frozen_and_unused_parameters_stay_put():
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    optimizer_for(used, unused, frozen, learning_rate=0.5).minimize(used @ frozen)
    assert_close(torch.stack([used, unused, frozen]), torch.tensor([[0.5, 0.5], [1, 1], [1, 1]]))


def test_a_weight_in_another_layout_takes_the_same_step():
    torch.manual_seed(0)
    plain, x = nn.Conv2d(2, 3, 2), torch.randn(4, 2, 3, 3)
    turned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for network in (plain, turned):
        optimizer_for(network).minimize(network(x).square().sum())
    assert_close(plain.weight, turned.weight)


def test_a_hook_that_edits_a_gradient_in_place_affects_one_step_only():
    optimizer = optimizer_for(weight := nn.Parameter(torch.ones(4)))
    for _ in range(3):
        (loss := weight.sum()).register_hook(lambda grad: grad.mul_(0.5))
        assert optimizer.minimize(loss) == 1
    assert optimizer.step == 3


@pytest.mark.parametrize(
    ("factory", "rate"),
    [
        (torch.optim.SGD, 0.25),
        (partial(torch.optim.SGD, lr=0.5), 0.5),
        (lambda weights: torch.optim.SGD(weights, 0.125), 0.125),
    ],
)
def test_a_factory_gets_the_learning_rate_unless_it_has_its_own(factory, rate):
    policy, batch = make_policy("dqn", optimizer=factory, learning_rate=0.25), make_batch("dqn")
    bias = policy.critic[1][2].bias
    for scheduled in ({}, {"learning_rate": 0.01}, {}):
        before = bias.detach().clone()
        policy.learn(batch, **scheduled)
        assert_close(bias, before - scheduled.get("learning_rate", rate) * bias.grad)


def test_torchs_own_object_goes_on_bit_for_bit_and_takes_a_scheduler():
    batch, (plain, asked) = make_batch("pg"), (make_policy("pg") for _ in range(2))
    for _ in range(2):
        plain.learn(batch)
        asked.learn(batch)
        assert type(asked.optimizer.torch_optimizer) is torch.optim.Adam
    assert not differing(plain.weights(), asked.weights())
    asked.halving = torch.optim.lr_scheduler.ExponentialLR(asked.optimizer.torch_optimizer, 0.5)
    asked.learn(batch)
    asked.halving.step()
    assert asked.learn(batch).learning_rate.item() == pytest.approx(5e-4)
    asked.reset_optimizers()
    assert asked.learn(batch).learning_rate.item() == pytest.approx(1e-3)


def test_a_loaded_state_follows_new_options_but_not_another_kind_of_optimiser():
    batch, first = make_batch("pg"), make_policy("pg")
    first.learn(batch)
    second = make_policy("pg", learning_rate=0.5)
    second.load_state_dict(first.state_dict())
    assert second.learn(batch).learning_rate == 0.5
    with pytest.raises(StateError, match="optimizer was Adam, and is RAdam"):
        make_policy("pg", optimizer="radam").load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamv"}, "did you mean 'adam"),
        ({"optimizer": "sgd", "betas": (0.9, 0.99)}, "sgd takes no betas"),
        ({"betas": (0.9,)}, "two numbers"),
        ({"betas": (0.9, 1.0)}, "Invalid beta"),
        ({"optimizer": "lbfgs"}, "computes the loss again"),
        ({"optimizer": lambda weights: None}, "must return a torch.optim.Optimizer"),
    ],
)
def test_an_optimiser_that_cannot_be_used_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        make_policy("dqn", **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", {"target_period": 2, "tau": 0.5, "max_grad_norm": 0.1}),
        ("pg", {}),
        ("td3", {"target_noise": 0, "critic_learning_rate": 0, "tau": 0.5}),
    ],
)
def test_accumulating_two_halves_is_one_update_on_the_whole(name, options):
    batch = as_dict(make_batch(name))
    whole, halves = (make_policy(name, accumulate=n, **RAW, **options) for n in (1, 2))
    for _ in range(4):
        whole.learn(batch)
        for rows in (slice(16), slice(16, None)):
            halves.learn(map_leaves(lambda x, rows=rows: x[rows], batch))
        assert_close(halves.weights(), whole.weights())


@pytest.mark.parametrize("name", KINDS)
def test_a_state_holds_the_gradients_that_wait_for_their_step(name):
    batch, (first, second) = make_batch(name), (make_policy(name, accumulate=3) for _ in range(2))
    for _ in range(4):
        first.learn(batch)
    second.load_state_dict(first.state_dict())
    for policy in (first, second, first, second):
        policy.learn(batch)
    assert not differing(first.state_dict(), second.state_dict())


def test_a_target_closes_its_share_of_the_gap():
    network = nn.Linear(1, 1)
    nn.init.zeros_(network.weight)
    target = Target(network, CPU)
    nn.init.constant_(network.weight, 8.0)
    for rate, expected in [(0.0, 0.0), (0.25, 2.0), (1.0, 8.0)]:
        target.rate.set(rate)
        target.follow()
        assert target.network.weight.item() == expected
