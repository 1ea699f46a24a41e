import numpy as np
import pytest
import torch

from rlweave import OfflineRLContext, OnlineRLContext, Task
from rlweave.data import ReplayBuffer, RolloutStorage
from rlweave.data.pairs import SnippetPairs
from rlweave.envs import make_env
from rlweave.framework import ConfigError, NonFiniteError, WiringError, as_batch, chain
from rlweave.middleware import collector, data_fetcher, data_pusher, gae_estimator
from rlweave.middleware.methods.learned_reward import (
    pair_evaluator,
    return_correlator,
    reward_relabeler,
    reward_saver,
)
from rlweave.policies.algorithms.reward_ensemble import load_reward
from rlweave.testing import FakePolicy, ScriptedEnv, check_middleware, run_middleware
from tests.datasets import episode, labelled
from tests.policies.test_reward_ensemble import linear


def digits(obs, action, next_obs):
    return 100 * obs[:, 0] + 10 * action.reshape(len(obs)) + next_obs[:, 0]


def collecting(count=1, **how):
    return collector(FakePolicy(1), make_env(lambda: ScriptedEnv([7.0, 7.0]), count), **how)


def test_trajectories_change_but_not_their_storage_or_the_logged_returns():
    storage = RolloutStorage(3)
    ctx = check_middleware(
        chain(collecting(2, steps=3, transitions=storage), reward_relabeler(digits))
    )
    # The second step ends its episode, and is scored on the true last observation.
    assert ctx.trajectories.reward.tolist() == [[11, 11], [112, 112], [11, 11]]
    assert set(storage.arrays()["reward"].ravel()) == {7}
    assert ctx.metrics.summary()["episode/return"].mean == 14


def test_episodes_are_relabelled_on_their_way_into_a_buffer():
    buffer = ReplayBuffer(10)
    check_middleware(chain(collecting(episodes=2), reward_relabeler(digits), data_pusher(buffer)))
    assert buffer[:].reward.tolist() == [11, 112, 11, 112]


def test_fetched_batches_are_relabelled_offline_and_the_buffer_is_not():
    buffer = ReplayBuffer(10)
    buffer.push(episode([(2, 0), (3, 0)], [7]))
    steps = chain(data_fetcher(buffer, 2, min_size=1), reward_relabeler(digits, data="train_data"))
    assert check_middleware(steps, OfflineRLContext()).train_data.reward.tolist() == [203, 203]
    assert buffer[:].reward.tolist() == [7]


def test_nested_observations_reach_the_function_as_batches_of_rows():
    obs = {"arm": torch.arange(6.0).view(3, 2, 1)}
    data = as_batch(
        {"obs": obs, "next_obs": obs, "action": torch.ones(3, 2), "reward": torch.ones(3, 2)}
    )
    relabel = reward_relabeler(lambda obs, action, next_obs: next_obs.arm[:, 0].numpy())
    assert run_middleware(relabel, trajectories=data).trajectories.reward.equal(obs["arm"][..., 0])


def test_nothing_to_relabel_and_wrong_places():
    ctx = OnlineRLContext()
    reward_relabeler(digits)(ctx)
    assert ctx.trajectories is ctx.episodes is None
    with pytest.raises(WiringError, match="reward_relabeler reads trajectories or episodes"):
        Task(OnlineRLContext()).use(reward_relabeler(digits), collecting(steps=1)).check()
    with pytest.raises(WiringError, match="move it before gae_estimator"):
        run_middleware(
            chain(collecting(steps=2), gae_estimator(FakePolicy()), reward_relabeler(digits))
        )
    buffer = ReplayBuffer(10, n_step=2)
    steps = collecting(steps=2), data_pusher(buffer), data_fetcher(buffer, 2)
    with pytest.raises(WiringError, match="n-step sample"):
        run_middleware(chain(*steps, reward_relabeler(digits, data="train_data")))


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda obs, *_: obs, ConfigError, r"must be \[2\], one a row, not \[2, 1\]"),
        (lambda obs, *_: 1 / obs[:, 0], NonFiniteError, "not finite"),
    ],
)
def test_a_faulty_reward_is_named(reward, error, message):
    with pytest.raises(error, match=message):
        run_middleware(chain(collecting(steps=2), reward_relabeler(reward)))


@pytest.mark.parametrize(("slope", "accuracy"), [(1.0, 1), (-1.0, 0), (0.0, 0.5)])
def test_pair_accuracy(slope, accuracy):
    pairs = SnippetPairs(labelled([4, 5, 6]), 20, lengths=(1, 3))
    ctx = check_middleware(pair_evaluator(linear([[slope, 0.0]], [0.0]), pairs), OfflineRLContext())
    assert ctx.metrics.summary()["reward/pair_accuracy"].mean == accuracy


def test_rank_correlation_is_spearmans_with_ties():
    def correlation(returns):
        table = torch.tensor(returns)
        step = return_correlator(lambda obs, *_: table[obs[:, 0].long()], labelled([1] * 4))
        return check_middleware(step, OfflineRLContext()).metrics.summary()

    assert correlation([1, 2, 3, 1000])["reward/rank_correlation"].mean == pytest.approx(1)
    # 1 − 6·Σd² / (n³ − n), with d = 1, 1, 0, 0
    assert correlation([2, 1, 3, 4])["reward/rank_correlation"].mean == pytest.approx(0.8)
    # Places 1.5, 1.5, 3, 4 against 1, 2, 3, 4
    assert correlation([0, 0, 3, 4])["reward/rank_correlation"].mean == pytest.approx(0.9**0.5)
    assert not correlation([5, 5, 5, 5])


def test_the_saver_writes_a_reward_that_loads(tmp_path):
    check_middleware(reward_saver(linear([[2.0, 0.0]], [1.0]), tmp_path / "mine.pt"))
    assert load_reward(tmp_path / "mine.pt").state_rewards(np.float32([[3, 0]])).tolist() == [7]
