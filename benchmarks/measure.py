"""Times one library on one workload, in this process, and prints the result as JSON.

`speed.py` starts this once for each measurement. Only the library under test is imported.
"""

import argparse
import json
import os
import resource
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).parent / "workloads"

# Trains up to a total of steps, and returns the steps and updates really made so far.
Trainer = Callable[[int], tuple[int, int]]


def rlweave_trainer(file: Path, variant: str, threads: int, folder: Path) -> Trainer:
    """The stock recipe, as `rlweave train --config FILE` builds it."""
    from rlweave import tune_process
    from rlweave.recipes import RECIPES, load_config

    precision = "bfloat16" if variant == "bf16" else "float32"
    changes = {"compile": variant != "eager", "policy": {"precision": precision}}
    tune_process(threads=threads)
    task = RECIPES[settings_of(file)["recipe"]].build(load_config(file).merged(changes), folder)

    def train(total: int) -> tuple[int, int]:
        ctx = task.run(max_env_steps=total)
        return ctx.env_step, ctx.train_iter

    return train


def peer_trainer(settings: dict[str, Any], library: str, threads: int) -> Trainer:
    if library == "sbx":  # XLA sizes its thread pool by the cores that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads if library == "sb3" else 1)
    recipe, batch_size = settings["recipe"], settings["batch_size"]
    # Both peers default to tanh and separate networks for PPO, and to ReLU for DQN and SAC.
    options = {"policy_kwargs": {"net_arch": settings["policy"]["hidden_sizes"]}}
    updates_per_count = 1
    if recipe == "ppo":
        options |= {"n_steps": settings["collect_steps"], "n_epochs": settings["epochs"]}
        updates_per_count = settings["num_envs"] * settings["collect_steps"] // batch_size
    else:
        options |= {
            "train_freq": settings["collect_steps"],
            "gradient_steps": settings["updates"],
            "learning_starts": settings["random_steps"],
            "buffer_size": settings["buffer_size"],
            "learning_rate": 3e-4,
        }
    if recipe == "dqn":
        options |= {
            "exploration_initial_eps": settings["epsilon_start"],
            "exploration_final_eps": settings["epsilon_end"],
            "target_update_interval": 1_000,
        }
    algorithm = getattr(
        __import__("sbx" if library == "sbx" else "stable_baselines3"), recipe.upper()
    )
    env = make_vec_env(settings["env"], settings["num_envs"], seed=0)
    model = algorithm("MlpPolicy", env, batch_size=batch_size, seed=0, device="cpu", **options)

    def train(total: int) -> tuple[int, int]:
        model.learn(total - model.num_timesteps, reset_num_timesteps=False)
        if library == "sbx":  # JAX returns before its work is done
            import jax

            jax.block_until_ready(jax.live_arrays())
        return model.num_timesteps, model._n_updates * updates_per_count

    return train


def environment_trainer(settings: dict[str, Any]) -> Trainer:
    """The ceiling: bare environments, given random actions that were drawn beforehand."""
    import gymnasium as gym

    envs = [gym.make(settings["env"]) for _ in range(settings["num_envs"])]
    actions, done = [envs[0].action_space.sample() for _ in range(997)], 0
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def train(total: int) -> tuple[int, int]:
        nonlocal done
        for step in range(done, total):
            env = envs[step % len(envs)]
            if any(env.step(actions[step % len(actions)])[2:4]):
                env.reset()
        done = total
        return total, 0

    return train


def settings_of(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("contender", choices=["eager", "compiled", "bf16", "sb3", "sbx", "env"])
    for name in ("threads", "warm_up", "steps"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    file, began = WORKLOADS / f"{given.workload}.toml", time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if given.contender == "env":
            train = environment_trainer(settings_of(file))
        elif given.contender in ("sb3", "sbx"):
            train = peer_trainer(settings_of(file), given.contender, given.threads)
        else:
            train = rlweave_trainer(file, given.contender, given.threads, Path(folder))
        steps_before, updates_before = train(given.warm_up)
        warm = time.perf_counter()
        steps, updates = train(steps_before + given.steps)
        seconds = time.perf_counter() - warm
    result = {
        "speed": (steps - steps_before) / seconds,
        "updates": updates - updates_before,
        "warm_up": warm - began,
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
