import numpy as np
import pytest

from rlweave import chain
from rlweave.framework import as_batch, as_dict
from rlweave.middleware import epochs, reward_relabeler, trainer
from rlweave.testing import FakePolicy, check_middleware, run_middleware


class Padded(FakePolicy):
    takes_padding = True


def numbered(time, envs, unreal=()):
    """Each `obs` is 10 × its environment + its time, and NaN in an autoreset step."""
    row = np.arange(time)[:, None] + 10.0 * np.arange(envs)
    valid = ~np.isin(row, unreal)
    obs = np.where(valid, row, np.nan)
    return as_batch({"obs": obs, "action": obs, "next_obs": obs, "reward": row, "valid": valid})


def seen(batches):
    return sorted(row for batch in batches for row in batch.obs.tolist())


REAL = [0, 2, 3, 4, 10, 11, 12]


@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize("has_company", [False, True])
def test_row_39_only_a_learner_that_asks_gets_padding(length, has_company):
    plain, padded, between = FakePolicy(), Padded(), []
    steps = [trainer(padded)] * has_company + [trainer(plain, name="plain")]
    look = lambda ctx: between.append(ctx.train_data)  # noqa: E731
    feed = epochs(look, *steps, look, batch_size=6, sequence_length=length)
    run_middleware(feed, trajectories=numbered(5, 2, unreal=[1, 13, 14]))
    assert seen(plain.batches) == REAL
    assert seen(between) == sorted(2 * REAL)
    assert all((batch.weight == 1).all() for batch in plain.batches)
    if has_company:
        assert [len(batch.weight) for batch in padded.batches] == [6, 6]
        assert set(seen(padded.batches)) == set(REAL)
        assert sorted(x for b in padded.batches for x in b.obs[b.weight > 0].tolist()) == REAL


def test_row_39_padded_sequences_keep_their_steps_in_place():
    learner = Padded()
    feed = epochs(chain(trainer(learner)), batch_size=6, sequence_length=3)
    check_middleware(feed, trajectories=numbered(5, 2, unreal=[1, 13, 14]))
    runs = [x for b in learner.batches for x in b.obs.where(b.weight > 0, -1)[b.sequences].tolist()]
    assert sorted(runs) == [[-1, -1, -1], [0, -1, 2], [3, 4, -1], [10, 11, 12]]


def test_row_39_a_padded_batch_has_the_changes_that_were_made_to_its_rows():
    learner = Padded()
    relabel = reward_relabeler(lambda obs, *_: obs - obs.mean(), data="train_data")
    run_middleware(epochs(relabel, trainer(learner), batch_size=8), trajectories=numbered(3, 1))
    (batch,) = learner.batches
    assert sorted(batch.reward[batch.weight > 0].tolist()) == [-1, 0, 1]
    assert len(batch.reward) == 8


def test_row_39_a_learner_is_asked_at_each_call_and_only_under_epochs():
    learner = Padded()
    feed = epochs(trainer(learner), batch_size=4)
    for learner.takes_padding in (True, False, True):
        ctx = run_middleware(feed, trajectories=numbered(3, 1))
    trainer(learner)(ctx)
    assert [len(as_dict(batch)["obs"]) for batch in learner.batches] == [4, 3, 4, 3]
