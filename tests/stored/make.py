"""Writes the stored runs that the current format lacks: python -m tests.stored.make

Run it for each new recipe, and for each new format. A stored run stays as it is, for good.
"""

import tempfile
from contextlib import chdir
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import numpy as np
from gymnasium import spaces

from rlweave import load_policy
from rlweave.framework.files import FORMAT_VERSION
from rlweave.policies import Team
from rlweave.recipes import RECIPES, save_config
from rlweave.runs.forks.script import script
from tests.runs import tiny_config, train

RUNS = {
    **{name: (name, {}) for name in RECIPES},
    "ppo-lstm": ("ppo", {"policy": {"lstm_size": 4}}),
    "sac-gru": ("sac", {"policy": {"gru_size": 4, "last_action": True}}),
    "ppo-self-play": (
        "ppo",
        {"env": "pettingzoo/pettingzoo.classic.tictactoe_v3", "self_play": True},
    ),
    "dqn-images": ("dqn", {"env": "rlweave/Catch-v0", "wrappers": ["ResizeObservation((8, 8))"]}),
}


def flat_actions(policy, flat_obs):
    """One row for each observation, whatever the spaces are."""
    if isinstance(policy, Team):
        (policy,) = policy.policies.values()
    actions = (policy.act(spaces.unflatten(policy.observation_space, row)) for row in flat_obs)
    return np.array([spaces.flatten(policy.action_space, action) for action in actions])


def store(recipe, changes, target):
    config = tiny_config(recipe, keep_checkpoints=1, **changes)
    config = config.merged({f"max_{config.unit}": 300 if config.unit == "env_steps" else 30})
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copytree(train(config, Path("run")), target, ignore=ignore_patterns("*.lock"))
    if getattr(config, "dataset", None):  # so it is resumed from inside its folder
        copytree(config.dataset, target / "demos")
        save_config(config := config.merged({"dataset": "demos"}), target / "config.toml")
    if getattr(config, "teacher", None):
        copy(config.teacher, target / "teacher.pt")
        save_config(config := config.merged({"teacher": "teacher.pt"}), target / "config.toml")
    (target / "script.txt").write_text(script(config, Path("scripted")), encoding="utf-8")
    policy = load_policy(target)
    (space := policy.observation_space).seed(0)
    obs = [spaces.flatten(space, space.sample()) for _ in range(4)]
    np.savez_compressed(target / "actions.npz", obs=obs, actions=flat_actions(policy, obs))


if __name__ == "__main__":
    for name, (recipe, changes) in RUNS.items():
        if not (target := Path(__file__).parent / f"format-{FORMAT_VERSION}" / name).exists():
            store(recipe, changes, target)
