import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlweave.data import ReplayBuffer
from rlweave.framework.batch import as_arrays
from rlweave.framework.files import read_file, write_file
from tests.data.reference import noise, sliding

LAYOUTS = {
    "channels first": lambda seed, n: sliding(noise(seed, n + 1, 16, 20)),
    "channels last": lambda seed, n: sliding(noise(seed, n + 1, 16, 20), axis=2),
    "stacks of RGB": lambda seed, n: sliding(noise(seed, n + 1, 16, 20, 3)),
    "RGB": lambda seed, n: [x[:, 0] for x in sliding(noise(seed, n + 1, 16, 20, 3), 1)],
    "RGB first": lambda seed, n: [x[:, 0] for x in sliding(noise(seed, n + 1, 3, 16, 20), 1)],
    "grey": lambda seed, n: [x[:, 0] for x in sliding(noise(seed, n + 1, 16, 20), 1)],
}


@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    capacity=st.integers(1, 20),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    bits=st.sampled_from([0, 1, 255]),  # with few, frames are equal or end in zero bytes
)
def test_samples_equal_plain_storage(layout, capacity, lengths, bits):
    buffer, ring, pushed = ReplayBuffer(capacity), {}, 0
    for seed, length in enumerate(lengths):
        obs, next_obs = (x & bits for x in LAYOUTS[layout](seed, length))
        buffer.push({"obs": obs, "next_obs": next_obs})
        ring |= {(pushed + t) % capacity: (obs[t], next_obs[t]) for t in range(length)}
        pushed += length
        buffer.load_state_dict(buffer.state_dict())
        stored = as_arrays(buffer[:])
        for k, field in enumerate(["obs", "next_obs"]):
            expected = np.stack([ring[slot][k] for slot in sorted(ring)])
            np.testing.assert_array_equal(stored[field], expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_holds_each_frame_once(tmp_path, layout):
    obs, next_obs = LAYOUTS[layout](0, 30)
    buffer, loaded = ReplayBuffer(1000), ReplayBuffer(1000)
    buffer.push({"obs": obs, "next_obs": next_obs})
    write_file(tmp_path / "buffer.pt", "buffer", buffer.state_dict())
    state = read_file(tmp_path / "buffer.pt", "buffer")
    assert state["frames"]["pixels"].size == 31 * 16 * 20 * (3 if "RGB" in layout else 1)
    loaded.load_state_dict(state)
    np.testing.assert_equal(as_arrays(loaded[:]), {"obs": obs, "next_obs": next_obs})


def bytes_held(fill):
    tracemalloc.start()
    try:
        kept = fill()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("axis", [0, 2])
def test_a_million_stacked_atari_frames_would_take_under_8_gb(axis):
    envs = [sliding(noise(seed, 251, 84, 84), axis=axis) for seed in range(4)]

    def fill():
        buffer, zeros = ReplayBuffer(1000), np.zeros(4, np.int64)
        small = ("action", "reward", "terminated", "truncated", "episode_id", "episode_step")
        for t in range(250):
            obs, next_obs = (np.stack([env[k][t] for env in envs]) for k in (0, 1))
            buffer.push({"obs": obs, "next_obs": next_obs} | dict.fromkeys(small, zeros))
        return buffer

    held, buffer = bytes_held(fill)
    assert 84 * 84 < held / len(buffer) < 8e9 / 1e6


def test_overwritten_frames_are_freed():
    def fill():
        buffer = ReplayBuffer(100)
        for seed in range(40):
            buffer.push({"obs": noise(seed, 1000, 32, 32)})
        return buffer

    assert bytes_held(fill)[0] < 40 * 1000 * 32 * 32 / 4
