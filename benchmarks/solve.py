"""Seconds to solve CartPole-v1: the `cartpole-256` preset, and SB3 with the zoo's settings.

    python benchmarks/solve.py

Solved means a mean of 490 over 50 deterministic episodes. Evaluating is not timed. Start-up
(imports, building and, for rlweave, compiling and the first iteration) is timed apart.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

# A function that trains up to a total of steps and returns the true total, and one that acts.
Agent = tuple[Callable[[int], int], Callable[[Any], Any]]
CHECK_EVERY = {"rlweave": 50_000, "sb3": 2_048}
BUDGET = {"rlweave": 2_000_000, "sb3": 100_000}


def rlweave_agent(seed: int, folder: Path) -> Agent:
    from rlweave import tune_process
    from rlweave.recipes import RECIPES, preset_config

    tune_process()
    config = preset_config("ppo", preset="cartpole-256")
    changes = {"seed": seed, "eval_env_steps": None, "stop_value": None}
    task = RECIPES["ppo"].build(config.merged(changes), folder)
    return lambda total: task.run(max_env_steps=total).env_step, task.objects["policy"].act


def sb3_agent(seed: int, folder: Path) -> Agent:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def left(_: float) -> float:  # SB3's own progress would start again with each `learn`
        return max(1 - steps() / BUDGET["sb3"], 0.0)

    def train(total: int) -> int:
        return model.learn(total - steps(), reset_num_timesteps=False).num_timesteps

    def steps() -> int:
        return model.num_timesteps if model else 0

    torch.set_num_threads(1)
    model = None
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=seed),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda progress: 1e-3 * left(progress),
        clip_range=lambda progress: 0.2 * left(progress),
        seed=seed,
    )
    return train, lambda obs: model.predict(obs, deterministic=True)[0]


def is_solved(act: Callable[[Any], Any]) -> bool:
    env, lost = gym.make("CartPole-v1"), 0
    for episode in range(50):
        obs, steps, ended = env.reset(seed=10_000 + episode)[0], 0, False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(act(obs))
            steps, ended = steps + 1, terminated or truncated
        if (lost := lost + 500 - steps) > 50 * 10:
            return False
    return True


def ceiling() -> float:
    """Steps a second of the preset's environments alone, which shows how quick the machine is."""
    env = gym.make_vec("CartPole-v1", 256, vectorization_mode="vector_entry_point")
    actions = [env.action_space.sample() for _ in range(4_000)]
    env.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        env.step(action)
    return 256 * len(actions) / (time.perf_counter() - began)


def solve(library: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        train, act = {"rlweave": rlweave_agent, "sb3": sb3_agent}[library](seed, Path(folder))
        steps, seconds = train(1), 0.0
        start_up = time.perf_counter() - began
        while not (solved := is_solved(act)) and steps < BUDGET[library]:
            began = time.perf_counter()
            steps = train(steps + CHECK_EVERY[library])
            seconds += time.perf_counter() - began
        result = {"solved": solved, "steps": steps, "seconds": seconds, "start_up": start_up}
        if library == "rlweave":  # then the rest of its budget in one go, for its speed
            began = time.perf_counter()
            speed = (train(BUDGET[library]) - steps) / (time.perf_counter() - began)
            return {**result, "speed": speed, "ceiling": ceiling(), "stays_solved": is_solved(act)}
    return {**result, "speed": steps / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("LIBRARY", "SEED"), help="a single run")
    if one := parser.parse_args().one:
        print(json.dumps(solve(one[0], int(one[1]))))
        return
    results: dict[str, list[Any]] = {library: [] for library in BUDGET}
    for seed in range(3):
        for library, runs in results.items():
            command = [sys.executable, __file__, "--one", library, str(seed)]
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            runs.append(json.loads(done.stdout.splitlines()[-1]))
            print(library, f"seed {seed}", runs[-1], flush=True)
    for library, runs in results.items():
        keys = [key for key in runs[0] if not key.endswith("solved")]
        medians = (f"{key} {statistics.median(run[key] for run in runs):,.1f}" for key in keys)
        print(f"{library}, medians:", ", ".join(medians))


if __name__ == "__main__":
    main()
