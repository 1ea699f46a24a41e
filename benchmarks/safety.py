"""Compares finished runs of `sac` and `safe-sac`: python benchmarks/safety.py DIR…

Both are judged by one rule, that of safe-sac's preset for the run's environment. Failures during
training are counted in the replay buffer of the last checkpoint, since `sac` does not log them.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from rlweave import OnlineRLContext, load_policy, tune_process
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.framework.tree import unflatten
from rlweave.middleware import collector
from rlweave.middleware.failure import failure_detector, failure_info_keys
from rlweave.middleware.shield import action_guard
from rlweave.policies.shield import ShieldedPolicy
from rlweave.recipes import RunConfig, load_config, preset_config
from rlweave.recipes.common import EVAL_SEED_OFFSET

EPISODES, RANDOM_EPISODES = 50, 500


def training_failures(folder: Path, rule: str) -> tuple[int, int]:
    """Failed episodes, and all of them."""
    state = read_last_checkpoint(folder)
    steps = unflatten(state["objects"]["buffer"]["columns"].items())
    if len(steps["reward"]) != state["context"]["env_step"]:
        sys.exit(f"the replay buffer of {folder} has lost its first steps; raise --buffer-size")
    ctx = OnlineRLContext()
    ctx.trajectories = {**steps, "valid": np.ones_like(steps["terminated"])}
    failure_detector(rule)(ctx)
    return int(ctx.trajectories.failed.sum()), state["context"]["env_episode"]


def play(config: RunConfig, policy: Any, rule: str, episodes: int, **options: Any) -> list[float]:
    """The mean return and the share of failures, in one environment that training has not seen."""
    ctx = OnlineRLContext(collect_kwargs={"deterministic": True})
    with config.make_env(1, seed=2 * EVAL_SEED_OFFSET) as env:
        collector(policy, env, episodes=episodes, info_keys=failure_info_keys(rule), **options)(ctx)
    failure_detector(rule)(ctx)
    return [ctx.metrics.summary()[name].mean for name in ("episode/return", "episode/failure")]


def main(folders: list[str]) -> None:
    tune_process()
    for folder in map(Path, folders):
        config, policy = load_config(folder / "config.toml"), load_policy(folder)
        rule = preset_config("safe-sac", config.env).to_dict()["failure"]
        failed, episodes = training_failures(folder, rule)
        value, share = play(config, policy, rule, EPISODES)
        line = f"{folder}: {failed} of {episodes} training episodes failed"
        line += f"; the final policy returns {value:.1f} and fails in {share:.0%}"
        if config.env == "rlweave/Cliff-v0":
            guard = [action_guard(policy)] if isinstance(policy, ShieldedPolicy) else []
            random = {"random_steps": sys.maxsize, "before_step": guard}
            _, share = play(config, policy, rule, RANDOM_EPISODES, **random)
            line += f"; random actions{' behind its shield' * len(guard)} fail in {share:.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
