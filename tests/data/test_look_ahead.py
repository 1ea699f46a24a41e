import copy

import numpy as np
import pytest

from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.framework import ConfigError


def rows(ids, steps):
    ids, steps = np.array(ids), np.array(steps)
    return {"episode_id": ids, "episode_step": steps, "at": {"id": ids, "step": steps}}


def stream(rng, count):
    """Three environments in turn, with episodes of all lengths, and now and then a step lost."""
    ids, steps = [0, 1, 2], [0, 0, 0]
    for k in np.arange(count) % 3:
        if rng.random() < 0.9:
            yield ids[k], steps[k]
        steps[k] += 1
        if rng.random() < 0.3 * k:  # the first environment's episode never ends
            ids[k], steps[k] = max(ids) + 1, 0


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("capacity", [1, 7, 40])
def test_it_equals_a_search_of_all_that_is_held_through_wraps_and_reloads(kind, capacity):
    rng, buffer, done = np.random.default_rng(capacity), kind(capacity), 0
    everything = list(stream(rng, 900))
    while done < len(everything):
        new = everything[done : (done := done + rng.choice([1, 4, 50], p=[0.6, 0.38, 0.02]))]
        buffer.push(rows(*zip(*new, strict=True)))
        if done % 97 == 0:
            state, buffer = copy.deepcopy(buffer.state_dict()), kind(capacity)
            buffer.load_state_dict(state)
        if rng.random() < 0.5:
            continue
        batch, fractions = buffer.sample(6), np.append(rng.random(4), [0, 1])
        found = buffer.look_ahead(batch, "at", fractions)
        for k, own in enumerate(np.stack([batch.episode_id, batch.episode_step], 1).tolist()):
            later = [x for x in everything[:done][-capacity:] if x[0] == own[0] and x[1] >= own[1]]
            expected = later[min(int(fractions[k] * len(later)), len(later) - 1)]
            assert (found["id"][k], found["step"][k]) == expected


def test_looking_ahead_changes_neither_samples_nor_state():
    one, other = ReplayBuffer(8), ReplayBuffer(8)
    for buffer in (one, other):
        buffer.push(rows([5] * 4, range(4)))
    assert one.look_ahead(one[:], "at.step", [1, 0.5, 0.49, 0]).tolist() == [3, 2, 2, 3]
    np.testing.assert_equal(one.state_dict(), other.state_dict())


def test_a_cleared_buffer_forgets_its_episodes():
    buffer = ReplayBuffer(8)
    for length in (5, 2):
        buffer.clear()
        buffer.push(rows([0] * length, range(length)))
        assert buffer.look_ahead(buffer[0], "at.step", [1]).tolist() == [length - 1]


def test_two_episodes_with_one_id_are_refused():
    buffer = ReplayBuffer(8)
    buffer.push(rows([3, 3, 3, 3], [0, 1, 0, 1]))
    with pytest.raises(ConfigError, match="a seed of its own"):
        buffer.look_ahead(buffer[0], "at", [0])


@pytest.mark.parametrize(
    ("batch", "field", "fractions", "message"),
    [
        (rows([9], [2]), "at", [0], "step 2 of episode 9 is not in this buffer"),
        (rows([1], [7]), "at", [0], "step 7 of episode 1 is not in this buffer"),
        (rows([1], [0]), "at", [0], "step 0 of episode 1 is not in this buffer"),  # overwritten
        (rows([1], [2]), "at.goal", [0], "needs at.goal"),
        ({"reward": np.zeros(1)}, "at", [0], "episode_id and episode_step"),
        (rows([1], [2]), "at", [1.5], "between 0 and 1"),
        (rows([1], [2]), "at", [0, 0], "for each row"),
    ],
)
def test_what_cannot_be_answered_is_refused(batch, field, fractions, message):
    buffer = ReplayBuffer(3)
    for step in range(4):
        buffer.push(rows([1], [step]))
        buffer.look_ahead(buffer[0], "at", [0])
    with pytest.raises(ConfigError, match=message):
        buffer.look_ahead(batch, field, fractions)
