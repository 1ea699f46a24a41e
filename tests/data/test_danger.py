import numpy as np
import pytest

from rlweave.data.danger import DangerBuffer, danger_labels
from rlweave.framework import ConfigError, StateError
from rlweave.framework.batch import as_arrays
from tests.runs import differences


def episode(number, length, ending):
    """Each observation is 100 times the episode's number, plus the step."""
    steps = np.arange(length)
    last = steps == length - 1
    return {
        "obs": (100.0 * number + steps)[:, None],
        "action": -steps[:, None].astype(np.float32),
        "terminated": last & (ending in ("failure", "success")),
        "truncated": last & (ending == "limit"),
        "failed": last & (ending == "failure"),
        "episode_id": np.full(length, number),
        "episode_step": steps,
        "valid": np.ones(length, bool),
    }


def held(buffer):
    """Pairs of an observation and its label."""
    rows = as_arrays(buffer[:]) if len(buffer) else {"obs": np.zeros((0, 1)), "danger": []}
    return sorted(zip(rows["obs"][:, 0], (round(float(x), 4) for x in rows["danger"]), strict=True))


def test_labels_rise_from_the_first_label_to_one():
    labels = danger_labels(np.array([11, 10, 9, 6, 3, 0]), 10, 0.7)
    np.testing.assert_allclose(labels, [0, 0, 0.7, 0.8, 0.9, 1], rtol=1e-6)
    assert danger_labels(np.array([1, 0]), 1, 0.7).tolist() == [0, 1]


def test_only_the_end_of_a_failed_episode_is_dead():
    buffer = DangerBuffer(99, horizon=4, holdout_period=None)
    endings = [(6, "failure"), (2, "success"), (2, "limit"), (2, "failure")]
    buffer.push([episode(number, *ending) for number, ending in enumerate(endings)])
    dead = [(2, 0.7), (3, 0.8), (4, 0.9), (5, 1), (300, 0.9), (301, 1)]
    assert held(buffer.training["dead"]) == dead
    assert held(buffer.training["safe"]) == [(x, 0) for x in (0, 1, 100, 101, 200, 201)]


def test_a_step_waits_while_a_failure_could_still_make_it_dead():
    buffer = DangerBuffer(99, horizon=4)
    buffer.push([episode(0, 5, "running")])
    assert held(buffer.training["safe"]) == [(0, 0), (1, 0)]
    assert not len(buffer.training["dead"])


@pytest.mark.parametrize("seed", range(5))
def test_each_step_gets_one_label_in_one_place_however_the_data_is_cut(seed):
    rng, streams, number = np.random.default_rng(seed), [], 0
    expected = {(part, kind): [] for part in ("training", "held_out") for kind in ("safe", "dead")}
    for _ in range(3):  # environments
        episodes, left = [], 80
        while left:
            length = min(left, rng.integers(1, 15))
            ending = rng.choice(["failure", "success", "limit"])
            episodes.append(episode(number, length, ending))
            for step in range(length):
                label = {1: 1, 2: 0.75, 3: 0.5}.get(length - step, 0) * (ending == "failure")
                place = "held_out" if number % 4 == 3 else "training", "dead" if label else "safe"
                expected[place].append((100 * number + step, label))
            number, left = number + 1, left - length
        streams.append({key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]})
    data = {key: np.stack([stream[key] for stream in streams], 1) for key in streams[0]}
    buffer, start = DangerBuffer(999, horizon=3, first_label=0.5, holdout_period=4), 0
    while start < 80:
        times = slice(start, start := start + rng.integers(1, 7))
        buffer.push({key: column[times] for key, column in data.items()})
        state, buffer = (
            buffer.state_dict(),
            DangerBuffer(999, horizon=3, first_label=0.5, holdout_period=4),
        )
        buffer.load_state_dict(state)
    for (part, kind), pairs in expected.items():
        assert pairs
        assert held(getattr(buffer, part)[kind]) == pairs
    assert 3 not in as_arrays(buffer.sample(2_000))["obs"] // 100 % 4


def test_it_is_ready_only_with_both_kinds_and_samples_half_of_each():
    buffer = DangerBuffer(99, horizon=2, holdout_period=2)
    buffer.push([episode(0, 30, "limit"), episode(1, 5, "failure")])  # the failure is held out
    assert not buffer.is_ready(1)
    buffer.push([episode(2, 2, "failure")])
    assert buffer.is_ready(32)
    assert not buffer.is_ready(33)
    batch = as_arrays(buffer.sample(40))
    assert (batch["danger"] > 0).sum() == 20
    assert ((batch["danger"] > 0) == (batch["obs"][:, 0] >= 200)).all()
    assert (batch["action"] == -(batch["obs"] % 100)).all()


def test_phantom_steps_are_left_out():
    buffer, steps = DangerBuffer(99), episode(0, 3, "limit")
    buffer.push({**steps, "valid": np.zeros(3, bool)})
    assert not differences(buffer.state_dict(), DangerBuffer(99).state_dict())


def test_mistakes_are_named():
    unmarked = {key: x for key, x in episode(0, 3, "limit").items() if key != "failed"}
    with pytest.raises(ConfigError, match=r"needs failed.*failure_detector"):
        DangerBuffer(99).push(unmarked)
    with pytest.raises(ConfigError, match="nothing to train on"):
        DangerBuffer(99, holdout_period=1)
    with pytest.raises(ConfigError, match="first_label must be above 0"):
        DangerBuffer(99, first_label=0)
    with pytest.raises(StateError, match="holdout_period were"):
        DangerBuffer(99, holdout_period=2).load_state_dict(DangerBuffer(99).state_dict())
