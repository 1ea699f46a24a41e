"""What every policy promises."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rlweave.framework import ConfigError, StateError
from tests.policies.cases import KINDS, differing, make_batch, make_policy

pytestmark = pytest.mark.parametrize("name", KINDS)


def test_weights_depend_on_the_seed_alone(name):
    before = torch.get_rng_state()
    first = make_policy(name, seed=1)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    assert not differing(first.state_dict(), make_policy(name, seed=1).state_dict())
    assert differing(first.weights(), make_policy(name, seed=2).weights())


def test_act_gives_what_the_environment_takes_and_leaves_training_alone(name):
    policy, env = make_policy(name), gym.make(KINDS[name][1])
    obs, before = env.reset(seed=0)[0], copy.deepcopy(policy.state_dict())
    for deterministic in (True, False):
        assert env.action_space.contains(policy.act(obs, deterministic))
    assert np.array_equal(policy.act(obs), policy.act(obs.tolist()))
    assert not differing(before, policy.state_dict())
    with pytest.raises(ConfigError, match="obs has shape"):
        policy.act(obs[None])


def test_copy_from_works_in_place_and_leaves_optimisers(name):
    source, policy, batch = make_policy(name, seed=1), make_policy(name), make_batch(name)
    obs, parameters = batch.obs, list(policy.parameters())
    policy.collect(obs)  # records the NumPy form before the copy
    for _ in range(2):
        source.learn(batch, learning_rate=0.1)
    policy.copy_from(source)
    assert not differing(policy.weights(), source.weights())
    assert all(a is b for a, b in zip(parameters, policy.parameters(), strict=True))
    assert not any(x.any() for key, x in policy.state_dict().items() if "optimizer" in key)
    actions = [p.collect(obs, deterministic=True)[0] for p in (policy, source)]
    assert torch.equal(*actions)
    with pytest.raises(StateError, match=r"\[8.*in the weights and \[16.*in this policy"):
        policy.copy_from(make_policy(name, hidden_sizes=(8,)))


def test_reset_optimizers(name):
    policy, batch = make_policy(name), make_batch(name)
    for _ in range(2):
        policy.learn(batch)
    weights = copy.deepcopy(policy.weights())
    policy.reset_optimizers()
    assert not any(x.any() for key, x in policy.state_dict().items() if "optimizer" in key)
    assert not differing(weights, policy.weights())


def test_a_deep_copy_is_a_policy_of_its_own(name):
    policy, batch = make_policy(name), make_batch(name)
    policy.collect(batch.obs)
    twin, before = copy.deepcopy(policy), copy.deepcopy(policy.state_dict())
    for _ in range(2):
        twin.learn(batch, learning_rate=0.1)
    assert not differing(before, policy.state_dict())
    for _ in range(2):
        policy.learn(batch, learning_rate=0.1)
    assert torch.equal(twin.collect(batch.obs)[0], policy.collect(batch.obs)[0])
    assert not differing(twin.state_dict(), policy.state_dict())


def test_a_users_encoder_and_loss_term_are_trained(name):
    class Pull(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = nn.Parameter(torch.zeros(()))

        def forward(self, policy, batch):
            return (self.x - 1) ** 2

    batch = make_batch(name)
    encoder = nn.Sequential(nn.Linear(batch.obs.shape[1], 6), nn.BatchNorm1d(6))
    pull, first = Pull(), encoder[0].weight.clone()
    policy = make_policy(name, encoder=encoder, extra_loss=pull)
    policy.act(batch.obs[0].numpy())  # one row, which batch norm takes only in eval mode
    assert encoder[1].num_batches_tracked == 0
    for _ in range(2):
        policy.learn(batch)
    assert pull.x > 0
    assert not torch.equal(encoder[0].weight, first)
    assert (encoder[1].num_batches_tracked > 0) != policy.is_on_policy
    assert not encoder.training


def test_the_normaliser_changes_only_at_the_first_step_after_an_update(name):
    policy, batch = make_policy(name, normalize_observations=True), make_batch(name)
    obs, normalizer = batch.obs.numpy(), policy.prepare.steps[0]
    policy.collect(obs[:1])
    policy.observe(obs)
    policy.collect(obs)
    assert normalizer.scale.eq(0).all()  # in one observation, nothing has varied
    policy.learn(batch)
    # Off-policy, the first update need not wait: no probability was stored.
    assert normalizer.scale.eq(0).all() == policy.is_on_policy
    policy.observe(obs := obs * 2)
    before = normalizer.scale.clone()
    policy.learn(batch)
    with policy.evaluating(seed=0):
        policy.collect(obs)
    assert normalizer.scale.equal(before)
    policy.collect(obs)
    obs = np.concatenate([obs / 2, obs])
    np.testing.assert_allclose(normalizer.mean, obs.mean(0), atol=1e-6)
    np.testing.assert_allclose(normalizer.scale, 1 / obs.std(0), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma must be between 0 and 1"),
        ({"hidden_sizes": (-4,)}, "hidden_sizes must be at least 1"),
        ({"device": "abacus"}, "cannot use the device 'abacus'"),
        ({"encoder": nn.Linear(99, 2)}, "encoder cannot take its input"),
        ({"critic": nn.Flatten(0)}, r"critic must return \[batch, \d\]"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        make_policy(name, **options)


def test_an_unknown_schedule_is_named(name):
    with pytest.raises(ConfigError, match="'learn_rate' cannot be scheduled; did you mean"):
        make_policy(name).learn(make_batch(name), learn_rate=0.1)
