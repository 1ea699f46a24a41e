import pytest
import torch
from pytest import approx
from torch import tensor
from torch.testing import assert_close

from rlweave.policies.nn import losses

SHARE = losses.shares(tensor([1.0, 1.0, 0.0]))


def test_policy_gradient_loss_ignores_padding():
    log_prob, advantage = tensor([-1.0, -2.0, -9.0]), tensor([2.0, -3.0, 9.0])
    assert losses.policy_gradient_loss(log_prob, advantage, SHARE) == -2.0


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2.0, -2.2, -2.0),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -2.0),
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 2.0),
        (1.5, 0.0, 0.0, 0.0),
    ],
)
def test_ppo_loss(ratio, advantage, loss, slope):
    ratio = tensor([ratio], requires_grad=True)
    result = losses.ppo_loss(ratio, tensor([advantage]), 0.2)
    assert result.item() == approx(loss)
    assert torch.autograd.grad(result, ratio)[0].item() == slope


def test_ppo_loss_is_the_papers_minimum():
    log_ratio, advantage = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    ratio = log_ratio.exp()
    paper = -torch.minimum(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage).mean()
    assert_close(losses.ppo_loss(ratio, advantage, tensor(0.3)), paper)


def test_value_loss():
    value, target = tensor([1.0, 5.0, 0.0]), tensor([2.0, 2.0, 99.0])
    assert losses.value_loss(value, target, SHARE) == 5.0


def test_td_loss():
    q, target = tensor([1.0, 5.0]), tensor([1.5, 2.0])
    assert losses.td_loss(q, target) == 4.625
    assert losses.td_loss(q, target, huber=True) == (0.125 + 2.5) / 2
    assert losses.td_loss(q, target, weight=tensor([1.0, 0.5])) == (0.25 + 4.5) / 2


def test_soft_actor_loss():
    assert losses.soft_actor_loss(tensor([1.0, 3.0]), tensor([-2.0, -4.0]), 0.5) == -3.5


def test_temperature_loss():
    # The entropy is -3 and its target -1, so a higher temperature lowers the loss.
    assert losses.temperature_loss(tensor(0.5), tensor([2.0, 4.0]), -1.0) == -1.0


def test_standardized():
    result = losses.standardized(tensor([1.0, 5.0, 100.0]), SHARE)
    assert result[:2].tolist() == [-1.0, 1.0]
    assert losses.standardized(tensor([7.0])).tolist() == [0.0]


@pytest.mark.parametrize("loss", [losses.policy_gradient_loss, losses.value_loss, losses.td_loss])
def test_a_column_against_a_row_is_refused(loss):
    with pytest.raises(ValueError, match="one shape"):
        loss(torch.zeros(4, 1), torch.zeros(4))
