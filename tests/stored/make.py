"""Writes the stored runs for the current format: python -m tests.stored.make

Run it once for each new format. Runs of older formats stay as they are, for good.
"""

import tempfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import numpy as np

from rlweave import load_policy
from rlweave.framework.files import FORMAT_VERSION
from tests.runs import tiny_config, train

# Between them: replay, priorities, n-step links, normalisers, unfinished episodes and an LSTM.
RUNS = {"sac": {}, "dqn": {}, "pg": {}, "ppo": {"policy": {"lstm_size": 4}}}

if __name__ == "__main__":
    for name, changes in RUNS.items():
        target = Path(__file__).parent / f"format-{FORMAT_VERSION}" / name
        with tempfile.TemporaryDirectory() as scratch:
            config = tiny_config(name, max_env_steps=300, keep_checkpoints=1, **changes)
            copytree(train(config, Path(scratch) / name), target, ignore=ignore_patterns("*.lock"))
        policy = load_policy(target)
        obs = np.random.default_rng(0).normal(size=(8, *policy.observation_space.shape))
        np.savez(target / "actions.npz", obs=obs, actions=[policy.act(row) for row in obs])
