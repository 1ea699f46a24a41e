from collections import Counter

import pytest

from rlweave import chain, linear
from rlweave.data import NamedMix, PrioritizedReplayBuffer, ReplayBuffer, WeightedMix
from rlweave.framework import ConfigError, WiringError
from rlweave.middleware import data_fetcher, data_pusher, trainer
from rlweave.testing import FakePolicy, run_middleware
from tests.middleware.helpers import batch


def uniform(*rewards):
    buffer = ReplayBuffer(1000)
    buffer.push(batch(reward=rewards))
    return buffer


def prioritized(*rewards):
    buffer = PrioritizedReplayBuffer(1000, alpha=1, beta=1)
    buffer.push(batch(reward=rewards))
    return buffer


def counts(buffer):
    """Draws are stratified, so these are the exact shares of the priorities."""
    return Counter(buffer.sample(40).reward.tolist())


def test_data_pusher_pushes_real_rows_into_each_buffer():
    buffers = ReplayBuffer(10), ReplayBuffer(10)
    step = data_pusher(*buffers)
    data = batch(reward=[[1.0, 2.0], [3.0, 4.0]], valid=[[True, False], [True, True]])
    run_middleware(step, trajectories=data)
    run_middleware(step, episodes=[batch(reward=[5.0]), batch(reward=[6.0, 7.0])])
    run_middleware(step)
    assert [buffer[:].reward.tolist() for buffer in buffers] == [[1, 3, 4, 5, 6, 7]] * 2


def test_data_fetcher_assigns_none_until_the_buffer_is_ready():
    buffer = uniform(1.0, 1.0, 1.0)
    assert run_middleware(data_fetcher(buffer, 4), train_data="stale").train_data is None
    assert run_middleware(data_fetcher(buffer, 2, min_size=4)).train_data is None
    assert run_middleware(data_fetcher(buffer, 3)).train_data.reward.tolist() == [1, 1, 1]


def test_priorities_are_updated_after_the_yield():
    buffer = prioritized(1.0, 3.0)
    run_middleware(data_fetcher(buffer, 2), then=trainer(FakePolicy()))
    assert counts(buffer) == {1: 10, 3: 30}
    step = data_fetcher(buffer, 4, min_size=1, beta=linear(0, 1, env_steps=10))
    weight = run_middleware(step, env_step=5).train_data.weight
    assert weight.tolist() == pytest.approx([1] + [3**-0.5] * 3, rel=1e-4)


def test_an_earlier_output_does_not_set_priorities():
    buffer = prioritized(1.0, 3.0)
    run_middleware(data_fetcher(buffer, 2), train_output=batch(priority=[9.0, 1.0]))
    assert counts(buffer) == {1: 20, 3: 20}


def test_a_learner_without_priorities_is_told_so():
    def learn(ctx):
        ctx.train_output = batch(loss=1.0)

    with pytest.raises(ConfigError, match="needs `priority`"):
        run_middleware(data_fetcher(prioritized(1.0), 1), then=learn)


@pytest.mark.parametrize(("beta", "weight"), [(0.0, 1), (0.5, 3**-0.5)])
def test_beta_may_be_a_number(beta, weight):
    buffer = prioritized(1.0, 3.0)
    run_middleware(data_fetcher(buffer, 2), then=trainer(FakePolicy()))
    ctx = run_middleware(data_fetcher(buffer, 4, min_size=1, beta=beta))
    assert ctx.train_data.weight.tolist() == pytest.approx([1] + [weight] * 3, rel=1e-4)


def test_another_batchs_priorities_are_refused():
    own, learn = prioritized(1.0, 3.0), trainer(FakePolicy())
    first, second = (data_fetcher(own, 2), learn), (data_fetcher(uniform(7.0, 7.0), 2), learn)
    with pytest.raises(WiringError, match="wrap each fetcher and its trainer in chain"):
        run_middleware(chain(*first, *second))
    run_middleware(chain(chain(*first), chain(*second)))
    assert counts(own) == {1: 10, 3: 30}


def test_a_buffer_of_ones_own_needs_only_slot_for_its_priorities():
    class Own(list):
        def sample(self, batch_size):
            return batch(reward=[2.0], **self[0])

        def update_priorities(self, slots, priorities):
            self.append((slots.item(), priorities.item()))

    run_middleware(data_fetcher(own := Own([{"slot": [5]}]), 1), then=trainer(FakePolicy()))
    assert own[1:] == [(5, 2)]
    with pytest.raises(ConfigError, match="must put `slot` in each sample"):
        run_middleware(data_fetcher(Own([{}]), 1))


def test_a_weighted_mix():
    own = prioritized(1.0, 3.0)
    mix = WeightedMix({"demos": uniform(*[7.0] * 6), "own": own}, {"demos": 3, "own": 1})
    ctx = run_middleware(data_fetcher(mix, 8), then=trainer(FakePolicy()))
    assert ctx.train_data.reward.tolist() == [7] * 6 + [1, 3]
    assert counts(own) == {1: 10, 3: 30}


def test_a_named_mix():
    failures = prioritized(1.0, 3.0)
    mix = NamedMix({"normal": uniform(7.0, 7.0), "failures": failures})

    def learn(ctx):
        ctx.train_output = {"priority": {"failures": ctx.train_data.failures.reward}}

    assert run_middleware(data_fetcher(mix, 3)).train_data is None
    ctx = run_middleware(data_fetcher(mix, 2), then=learn)
    assert ctx.train_data.normal.reward.tolist() == [7, 7]
    assert counts(failures) == {1: 10, 3: 30}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (data_pusher, "needs a buffer"),
        (lambda: data_fetcher(ReplayBuffer(4), 0), "batch_size must be at least 1"),
        (lambda: data_fetcher(ReplayBuffer(4), 5), "would never hold the 5"),
        (lambda: data_fetcher(ReplayBuffer(4), 2, beta=lambda ctx: 1), "beta is for"),
        (lambda: data_fetcher(ReplayBuffer(4), 2, beta=0.0), "beta is for"),
        (lambda: data_fetcher(prioritized(1.0), 2, beta=2), "beta must be between 0 and 1"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
