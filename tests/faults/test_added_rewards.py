"""Fault 70: an added or learned reward makes the agent shun its goal."""

import numpy as np
import pytest
import torch

from rlweave import load_policy
from rlweave.cli import main
from rlweave.data import Demonstrations, SnippetPairs
from rlweave.policies import RewardEnsemble
from tests.datasets import LINE, PUSH, episode


def test_row_70_curiosity_does_not_keep_the_agent_from_a_goal_that_ends_the_episode(tmp_path):
    """Try: ppo-rnd's defaults on a small lake. Right: it walks to the goal by a shortest way."""
    line = "train ppo-rnd --env FrozenLake-v1 --env-kwargs is_slippery=false --max-env-steps 12000"
    assert main([*line.split(), "--eval-env-steps", "None", "--run-dir", str(tmp_path)]) == 0
    policy, state = load_policy(tmp_path), 0
    for _ in range(6):
        state += (-1, 4, 1, -4)[policy.act(state)]
        assert state not in (5, 7, 11, 12)  # the holes
    assert state == 15


def corridor(steps):
    """It goes from 0 to 1 at an even pace, and terminates there."""
    ending = np.arange(steps) == steps - 1
    states = [(x, 0) for x in np.linspace(0, 1, steps + 1)]
    return episode(states) | {"terminated": ending, "truncated": ~ending & False}


@pytest.mark.parametrize("sign", [-1, 1], ids=["sooner is better", "later is better"])
def test_row_70_the_ranking_decides_whether_a_step_is_worth_more_than_the_end(sign):
    """Try: episodes that differ only in when they end. Right: each step's reward has that sign."""
    lengths = np.arange(10, 40, 3)
    shown = Demonstrations(LINE, PUSH, [*map(corridor, lengths)], ranks=sign * lengths)
    pairs = SnippetPairs(shown, 500, members=2, lengths=(4, 6))
    reward = RewardEnsemble(LINE, PUSH, members=2, hidden_sizes=(16,), learning_rate=0.01)
    reward.fit_normalizer(pairs.obs)
    for _ in range(150):
        reward.learn(pairs.sample(32))
    learned = reward.state_rewards(torch.tensor(corridor(10)["next_obs"]))
    assert (sign * learned > 0).all()


def test_row_70_a_snippet_past_an_end_holds_nothing():
    shown = Demonstrations(LINE, PUSH, [corridor(8), corridor(2)], ranks=[0, 1])
    valid = SnippetPairs(shown, 200, lengths=(3, 3)).sample(200).valid[0].sum(2)
    assert set(valid[:, 0].tolist()) == {3} and set(valid[:, 1].tolist()) == {0, 1, 2}
    cut = SnippetPairs(shown, 200, lengths=(3, 3), past_ends=False).sample(200).valid
    assert cut.shape[-1] == 2 and cut.all()
