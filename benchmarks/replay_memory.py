"""Fills a replay buffer with stacked 84×84 frames, and prints how much resident memory grew.

python benchmarks/replay_memory.py [--transitions 1000000]
"""

import argparse
import resource
import sys
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlweave.data import ReplayBuffer

EPISODE_STEPS, STACK, SIDE = 1_000, 4, 84


def episode(number: int) -> dict[str, Any]:
    """Frames of noise, so no two are equal. The first stack repeats the first frame."""
    frames = np.random.default_rng(number).integers(
        256, size=(EPISODE_STEPS + 1, SIDE, SIDE), dtype=np.uint8
    )
    padded = np.concatenate([frames[:1]] * (STACK - 1) + [frames])
    stacks = np.moveaxis(sliding_window_view(padded, STACK, axis=0), -1, 1)
    steps = np.arange(EPISODE_STEPS)
    return {
        "obs": stacks[:-1],
        "next_obs": stacks[1:],
        "action": steps % 6,
        "reward": np.zeros(EPISODE_STEPS, np.float32),
        "terminated": steps == EPISODE_STEPS - 1,
        "truncated": np.zeros(EPISODE_STEPS, bool),
        "episode_id": np.full(EPISODE_STEPS, number),
        "episode_step": steps,
        "train_iter": steps,
    }


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transitions", type=int, default=1_000_000)
    episodes = max(parser.parse_args().transitions // EPISODE_STEPS, 1)
    before = peak_resident_bytes()
    buffer = ReplayBuffer(episodes * EPISODE_STEPS)
    for number in range(episodes):
        buffer.push(episode(number))
    grown = peak_resident_bytes() - before
    for number in (0, episodes - 1):
        stored = buffer[number * EPISODE_STEPS : (number + 1) * EPISODE_STEPS]
        for field in ("obs", "next_obs"):
            np.testing.assert_array_equal(stored[field].numpy(), episode(number)[field])
    print(
        f"{len(buffer):,} transitions: resident memory grew by {grown / 1e9:.2f} GB, "
        f"{grown / len(buffer):,.0f} bytes each"
    )


if __name__ == "__main__":
    main()
