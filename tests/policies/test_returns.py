import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from rlweave.policies.nn.returns import discounted_returns, gae, n_step_target

NO = tensor([False, False, False])
LAST = tensor([False, False, True])
REWARD, VALUE, NEXT = tensor([1.0, 2.0, 3.0]), tensor([4.0, 2.0, 6.0]), tensor([2.0, 6.0, 8.0])


def test_discounted_returns():
    assert discounted_returns(REWARD, gamma=0.5).tolist() == [2.75, 3.5, 3.0]
    assert discounted_returns(REWARD, gamma=0.5, bootstrap=8.0).tolist() == [3.75, 5.5, 7.0]
    assert REWARD.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (NO, NO, [-1.1875, 3.25, 1.0]),  # δ = -2, 3, 1 and γλ = 0.25
        (NO, LAST, [-1.1875, 3.25, 1.0]),
        (LAST, NO, [-1.4375, 2.25, -3.0]),
        (LAST, LAST, [-1.4375, 2.25, -3.0]),
        (NO, tensor([False, True, False]), [-1.25, 3.0, 1.0]),
        (tensor([False, True, False]), NO, [-2.0, 0.0, 1.0]),
    ],
)
def test_gae(terminated, truncated, expected):
    assert (
        gae(REWARD, VALUE, NEXT, terminated, truncated, gamma=0.5, gae_lambda=0.5).tolist()
        == expected
    )


def test_gae_passes_nothing_through_a_row_that_is_not_valid():
    valid = tensor([True, False, True])
    assert gae(REWARD, VALUE, NEXT, NO, NO, gamma=0.5, gae_lambda=0.5, valid=valid).tolist() == [
        -2.0,
        0.0,
        1.0,
    ]


@given(st.integers(1, 30), st.floats(0, 1), st.integers(0, 99))
def test_gae_with_lambda_one_is_the_return_less_the_value(length, gamma, seed):
    reward, values = torch.randn(2, length + 1, generator=torch.Generator().manual_seed(seed))
    no = torch.zeros(length, dtype=torch.bool)
    advantage = gae(reward[:-1], values[:-1], values[1:], no, no, gamma=gamma, gae_lambda=1.0)
    returns = discounted_returns(reward[:-1], gamma=gamma, bootstrap=float(values[-1]))
    assert_close(advantage, returns - values[:-1])


def test_one_step_target():
    assert n_step_target(REWARD, NEXT, LAST, gamma=0.5).tolist() == [2.0, 5.0, 3.0]


def test_n_step_target_discounts_by_the_steps_really_taken():
    reward = tensor([[1.0, 2.0, 4.0], [1.0, 2.0, 0.0], [1.0, 0.0, 0.0]])
    target = n_step_target(reward, torch.full((3,), 8.0), LAST, gamma=0.5, steps=tensor([3, 2, 1]))
    assert target.tolist() == [4.0, 4.0, 1.0]


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"next_value \[3, 1\]"):
        n_step_target(REWARD, NEXT[:, None], NO, gamma=0.5)
    with pytest.raises(ValueError, match=r"value \[3, 1\]"):
        gae(REWARD, VALUE[:, None], NEXT, NO, NO, gamma=0.5, gae_lambda=0.5)
