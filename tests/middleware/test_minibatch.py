import numpy as np
import pytest

from rlweave import OnlineRLContext, Task
from rlweave.framework import ConfigError
from rlweave.middleware import epochs
from rlweave.testing import run_middleware
from tests.middleware.helpers import batch


def numbered(time, envs, phantom=()):
    """Each row's `row` is 10 × its environment + its time."""
    row = np.arange(time)[:, None] + 10 * np.arange(envs)
    return batch(row=row, valid=~np.isin(row, phantom))


def minibatches(options, **fields):
    seen = []
    run_middleware(epochs(lambda ctx: seen.append(ctx.train_data), **options), **fields)
    return seen


def real(*batches):
    return [row for each in batches for row in each.row[each.weight > 0].tolist()]


def test_each_pass_uses_every_real_row_once():
    seen = minibatches({"times": 2, "batch_size": 4}, trajectories=numbered(5, 2, phantom=[12]))
    assert [b.weight.tolist() for b in seen] == [[1] * 4, [1] * 4, [1]] * 2
    first, second = real(*seen[:3]), real(*seen[3:])
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4, 10, 11, 13, 14]
    assert first != second


def test_episodes_are_joined_and_their_own_weights_kept():
    episodes = [batch(row=[1, 2], weight=[0.5, 1.0]), batch(row=[3], weight=[2.0])]
    (only,) = minibatches({"batch_size": 4}, episodes=episodes)
    pairs = sorted(zip(only.weight.tolist(), only.row.tolist(), strict=True))
    assert pairs == [(0.5, 1), (1, 2), (2, 3)]


def test_sequences_are_consecutive_steps_of_one_environment():
    options = {"batch_size": 6, "sequence_length": 3}
    seen = minibatches(options, trajectories=numbered(5, 2, phantom=[1, 13, 14]))
    runs = [run for b in seen for run in b.row[b.sequences].tolist()]
    assert sorted(runs) == [[0], [2], [3, 4], [10, 11, 12]]


@pytest.mark.parametrize("length", [None, 2])
def test_without_real_rows_nothing_runs(length):
    options = {"batch_size": 2, "sequence_length": length}
    assert minibatches(options, trajectories=numbered(1, 1, phantom=[0])) == []
    assert minibatches(options, episodes=[]) == []
    assert run_middleware(epochs(**options), train_data="stale").train_data is None


def test_the_order_follows_the_seed_and_is_saved():
    def build(seed):
        order = []
        return order, Task(OnlineRLContext()).use(
            lambda ctx: setattr(ctx, "trajectories", numbered(10, 1)),
            epochs(lambda ctx: order.append(real(ctx.train_data)), batch_size=10, seed=seed),
        )

    (whole, first), (rest, second), (other, third) = build(0), build(0), build(1)
    first.run(max_iterations=1)
    second.load_state_dict(first.state_dict())
    for task in (first, second, third):
        task.run(max_iterations=2)
    assert rest == whole[1:] != other[1:]


def test_the_batch_must_hold_whole_sequences():
    with pytest.raises(ConfigError, match="multiple of sequence_length 3"):
        epochs(batch_size=4, sequence_length=3)
