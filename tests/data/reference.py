"""Made-up trajectories, and the slow and obvious way to replay them."""

import itertools

import numpy as np

from rlweave.framework.batch import as_arrays
from rlweave.framework.tree import map_leaves


def stacked(trees):
    return map_leaves(lambda *parts: np.stack(parts), *trees)


def one_environment(rng, ids, phantoms):
    """Endless episodes of 1 to 4 steps. An observation is [episode, step]."""
    for episode in ids:
        length, ending = rng.integers(1, 5), rng.integers(1, 4)
        for step in range(length + phantoms):
            is_last = step == length - 1
            yield {
                "obs": {"keys": np.float32([episode, step])},
                "next_obs": {"keys": np.float32([episode, step + 1])},
                "action": rng.integers(9),
                "reward": np.float32(rng.integers(1, 99)),
                "next_action_mask": rng.random(3) < 0.5,
                "terminated": np.bool_(is_last and ending & 1),
                "truncated": np.bool_(is_last and ending & 2),
                "valid": np.bool_(step < length),
                "episode_id": np.int64(episode),
                "episode_step": np.int64(step),
            }


def collections(seed, num_envs, lengths, phantoms=False):
    """For each length, trajectories [time, env] and their real rows, oldest first."""
    rng, ids = np.random.default_rng(seed), itertools.count()
    envs = [one_environment(rng, ids, phantoms) for _ in range(num_envs)]
    for length in lengths:
        steps = [[next(env) for env in envs] for _ in range(length)]
        rows = [
            {field: value for field, value in row.items() if field != "valid"}
            for step in steps
            for row in step
            if row["valid"]
        ]
        yield stacked([stacked(step) for step in steps]), rows


def expected_slots(history, capacity, n_step):
    """What each slot should give, after the rows of `history` have been pushed."""
    slots = {}
    for number in range(max(len(history) - capacity, 0), len(history)):
        row = history[number]
        if n_step > 1:
            path = [x for x in history[number:] if x["episode_id"] == row["episode_id"]][:n_step]
            last = ("next_obs", "next_action_mask", "terminated", "truncated")
            rewards = [x["reward"] for x in path] + [0] * (n_step - len(path))
            row = row | {field: path[-1][field] for field in last}
            row |= {"reward": np.float32(rewards), "steps": np.int64(len(path))}
        slots[number % capacity] = row
    return stacked([slots[slot] for slot in sorted(slots)])


def assert_holds(buffer, history):
    assert len(buffer) == min(len(history), buffer.capacity)
    expected = expected_slots(history, buffer.capacity, buffer.n_step)
    np.testing.assert_equal(as_arrays(buffer[:]), expected)


def sliding(frames, depth=4, axis=0):
    """One episode of stacked observations, as Gymnasium pads them."""
    padded = [frames[0]] * (depth - 1) + list(frames)
    stacks = np.stack([np.stack(padded[t : t + depth], axis) for t in range(len(frames))])
    return stacks[:-1], stacks[1:]


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
