"""What a subclass of `Learner` gets, and the limits of the policies and wrappers built on it."""

import copy

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from rlweave.framework import ConfigError, StateError, as_batch
from rlweave.policies import NetworkOptions, PolicyOptions, PolicyWrapper, RewardEnsemble
from rlweave.policies.core.learner import Learner
from tests.policies.cases import RAW, differing, make_policy

LINE = Box(-1000, 1000, (1,))
BATCH = as_batch({"obs": torch.tensor([[1.0], [3.0]]), "reward": torch.tensor([2.0, 6.0])})


class Regression(Learner):
    def __init__(self, **options):
        super().__init__(LINE, PolicyOptions(hidden_sizes=(), learning_rate=0.1), **options)
        with self.building():
            self.head = self.make_head("head", None, 1, 1)
        self.optimizer = self.make_optimizer(self.head)

    def update_inputs(self, rows):
        return (self.normal(rows),)

    def update(self, batch, noise):
        guess = self.head(self.prepare(batch["obs"])).squeeze(1)
        loss = (guess - batch["reward"] + 1e-3 * noise).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss.detach()}


@pytest.mark.parametrize("is_fitted", [True, False])
def test_it_fits_a_line_to_normalised_observations(is_fitted):
    learner = Regression(normalize_observations=True)
    with pytest.raises(ConfigError, match="fit_normalizer"):
        learner.learn({"reward": BATCH.reward})
    if is_fitted:
        learner.fit_normalizer(BATCH.obs)
    for _ in range(200):
        learner.learn(BATCH)  # either way they become -1 and 1
    assert learner.prepare.steps[0].moments.count == (2 if is_fitted else 400)
    assert [x.item() for x in learner.head.parameters()] == pytest.approx([2, 4], abs=0.01)


def test_its_state_holds_its_optimiser_and_generator_and_its_weights_do_not():
    first, second = Regression(**RAW), Regression(seed=1, **RAW)
    first.learn(BATCH)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.learn(BATCH).loss == second.learn(BATCH).loss
    assert not differing(first.state_dict(), second.state_dict())
    assert [key for key in first.weights() if not key.startswith("meaning.")] == [
        "head.0.weight",
        "head.0.bias",
    ]


@pytest.mark.parametrize(
    "make", [Regression, lambda: make_policy("sac"), lambda: RewardEnsemble(LINE, LINE, members=1)]
)
def test_no_way_of_moving_parts_it_from_its_optimiser(make):
    learner = make()
    holder = nn.ModuleList([learner])
    for move in (learner.double, learner.half, lambda: learner.to("meta"), holder.bfloat16):
        with pytest.raises(ConfigError, match="cannot move"):
            move()
    assert learner.float().cpu().to("cpu") is learner
    assert {weight.dtype for weight in learner.parameters()} == {torch.float32}


def test_a_mask_is_given_by_name():
    policy, mask = make_policy("dqn"), torch.tensor([[False, True]])
    with pytest.raises(TypeError, match="positional"):
        policy.collect(torch.zeros(1, 4), mask)
    with pytest.raises(TypeError, match="positional"):
        policy.act([0, 0, 0, 0], True, [0, 1])
    assert policy.collect(torch.zeros(1, 4), action_mask=mask)[0].tolist() == [1]


def test_only_the_extra_losses_may_be_missing_from_weights():
    plain, other = Regression(), Regression()
    other.extra_loss = other.extra_critic_loss = nn.Linear(1, 1)
    plain.load_weights(other.weights())
    other.extra_head = nn.Linear(1, 1)
    with pytest.raises(StateError, match="extra_head"):
        plain.load_weights(other.weights())


def test_a_wrapper_with_other_actions_has_no_q_values():
    inner = make_policy("sac")
    assert PolicyWrapper(inner).q_values == inner.q_values
    assert not hasattr(PolicyWrapper(inner, action_space=LINE), "q_values")


def test_a_wrapper_that_trains_nothing_refuses_options_for_training():
    inner = make_policy("sac")
    with pytest.raises(ConfigError, match="give these to the inner policy"):
        PolicyWrapper(inner, learning_rate=0.1)
    assert PolicyWrapper(inner, NetworkOptions(), hidden_sizes=(4,)).options.hidden_sizes == (4,)
