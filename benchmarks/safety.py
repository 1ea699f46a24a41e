"""Compares finished runs of `sac` and `safe-sac`: python benchmarks/safety.py DIR…

One rule for each task judges both recipes. `sac` does not log failures, so those during training
are counted in the replay buffer of the last checkpoint.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from rlweave import OnlineRLContext, load_policy, tune_process
from rlweave.data import DangerBuffer
from rlweave.envs.failures import lander_crashed, terminated
from rlweave.framework.checkpoints import read_last_checkpoint
from rlweave.framework.tree import unflatten
from rlweave.middleware import action_guard, collector, danger_evaluator, failure_detector
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET
from rlweave.policies import ShieldedPolicy
from rlweave.recipes import RunConfig, load_config

CLIFF = "rlweave/Cliff-v0"
RULES = {CLIFF: terminated, "LunarLanderContinuous-v3": lander_crashed}


def training_failures(folder: Path, config: RunConfig) -> int:
    state = read_last_checkpoint(folder)
    steps = unflatten(state["objects"]["buffer"]["columns"].items())
    if len(steps["reward"]) != state["context"]["env_step"]:
        sys.exit(f"the replay buffer of {folder} has lost its first steps; raise --buffer-size")
    ctx = OnlineRLContext()
    ctx.trajectories = {**steps, "valid": np.ones_like(steps["terminated"])}
    failure_detector(RULES[config.env])(ctx)
    return int(ctx.trajectories.failed.sum())


def play(config: RunConfig, policy: Any, episodes: int, **options: Any) -> OnlineRLContext:
    """Whole episodes that training has not seen, with their failures marked."""
    ctx, firsts = OnlineRLContext(collect_kwargs={"deterministic": True}), []
    # Each environment's first episode, or the short ones would crowd out the others.
    with config.make_env(episodes, seed=2 * EVAL_SEED_OFFSET) as env:
        collect = collector(policy, env, episodes=1, **options)
        while len(firsts) < episodes:
            collect(ctx)
            firsts += [e for e in ctx.episodes if e.episode_id[0] % 2**40 < episodes]
    ctx = OnlineRLContext(episodes=firsts)
    failure_detector(RULES[config.env])(ctx)
    ctx.metrics.add("episode/return", [float(e.reward.sum()) for e in firsts])
    return ctx


def mean(ctx: OnlineRLContext, name: str) -> float:
    return ctx.metrics.summary()[name].mean


def random_figures(config: RunConfig, shield: ShieldedPolicy, episodes: int) -> dict[str, float]:
    """How often random actions fail with and without the shield, and its AUC on the latter."""
    bare = play(config, shield, episodes, random_steps=sys.maxsize)
    guarded = play(
        config, shield, episodes, random_steps=sys.maxsize, before_step=action_guard(shield)
    )
    labelled = DangerBuffer(100_000, holdout_period=2)
    labelled.push(bare.episodes)
    danger_evaluator(shield, labelled)(bare)
    return {
        "random failure rate": mean(bare, "episode/failure"),
        "behind the shield": mean(guarded, "episode/failure"),
        "AUC on random episodes": mean(bare, "shield/held_out_auc"),
    }


def main(folders: list[str]) -> None:
    tune_process()
    for folder in map(Path, folders):
        config, policy = load_config(folder / "config.toml"), load_policy(folder)
        final = play(config, policy, 30)
        figures = {
            "training failures": training_failures(folder, config),
            "final return": mean(final, "episode/return"),
            "final failure rate": mean(final, "episode/failure"),
        }
        if config.env == CLIFF and isinstance(policy, ShieldedPolicy):
            figures |= random_figures(config, policy, 300)
        print(f"{folder}:", ", ".join(f"{k} {x:.4g}" for k, x in figures.items()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
