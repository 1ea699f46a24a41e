"""Trains with default settings on tasks that have no preset, and prints every seed's score.

A score is 0 for random play and 1 for the task's good policy. Stop it at any time: the same
command goes on with the runs that are missing. Words after `--` go to `rlweave train`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
from untuned_tasks import REPORTED, TASKS, TUNING

STEPS = {"ppo": 100_000, "dqn": 50_000, "sac": 15_000}
STEPS |= {"pg": 100_000, "pqn": 100_000, "rainbow": 50_000, "td3": 15_000, "tqc": 15_000}
_TAKES_DISCRETE = {"ppo": None, "pg": None, "dqn": True, "pqn": True, "rainbow": True}


def mean_return(name: str, act: Callable[[gym.Env, Any], Any]) -> float:
    """Everyone plays the same episodes, which no run has trained on."""
    env, total = gym.make(f"{name}-v0"), 0.0
    env.action_space.seed(0)
    for episode in range(TASKS[name].episodes):
        obs, is_over = env.reset(seed=10**6 + episode)[0], False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(act(env, obs))
            total, is_over = total + float(reward), terminated or truncated
    return total / TASKS[name].episodes


def references(name: str) -> tuple[float, float]:
    """The returns of random play and of the good policy."""
    at_random = mean_return(name, lambda env, obs: env.action_space.sample())
    return at_random, mean_return(name, lambda env, obs: TASKS[name].rule(env.unwrapped))


def train_ours(recipe: str, name: str, seed: int, folder: Path, flags: list[str]) -> Any:
    from rlweave import load_policy
    from rlweave.cli import main

    line = f"train {recipe} --env untuned_tasks:{name}-v0 --seed {seed} --overwrite"
    arguments = [*line.split(), "--max-env-steps", str(STEPS[recipe]), "--run-dir", str(folder)]
    if main([*arguments, *flags]):
        raise SystemExit(1)
    policy = load_policy(folder)
    return lambda env, obs: policy.act(obs)


def train_sb3(recipe: str, name: str, seed: int, folder: Path, flags: list[str]) -> Any:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    kind = getattr(stable_baselines3, recipe.upper())
    model = kind("MlpPolicy", gym.make(f"{name}-v0"), seed=seed, device="cpu").learn(STEPS[recipe])

    def act(env: gym.Env, obs: Any) -> Any:
        action = model.predict(obs, deterministic=True)[0]
        return int(action) if TASKS[name].is_discrete else action

    return act


def one_run(contender: str, recipe: str, name: str, seed: str, folder: str, *flags: str) -> None:
    train, began = train_sb3 if contender == "sb3" else train_ours, time.perf_counter()
    act = train(recipe, name, int(seed), Path(folder), list(flags))
    result = {"seconds": time.perf_counter() - began, "return": mean_return(name, act)}
    Path(f"{folder}.json").write_text(json.dumps(result))


def trained_return(given: Any, contender: str, recipe: str, name: str, seed: int) -> float:
    label, _, checkout = contender.partition("=")
    folder = given.folder.absolute() / label / f"{recipe}-{name}" / f"seed{seed}"
    if not (result := Path(f"{folder}.json")).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, __file__, "--one", label, recipe, name, str(seed), str(folder)]
        variables = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
        done = subprocess.run([*command, *given.flags], env=variables, capture_output=True)
        if done.returncode:
            raise SystemExit(f"{folder} failed:\n{done.stderr.decode()[-2000:]}")
    return json.loads(result.read_text())["return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["ppo", "dqn", "sac"], choices=STEPS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="by default the reported half")
    parser.add_argument("--tuning", action="store_true", help="the other half")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    about = "rlweave, sb3, or NAME=DIR for another checkout of rlweave"
    parser.add_argument("--contenders", nargs="+", default=["rlweave", "sb3"], help=about)
    parser.add_argument("--folder", type=Path, default=Path("runs/untuned"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("flags", nargs="*")
    given = parser.parse_args()
    names = given.tasks or list(TUNING if given.tuning else REPORTED)
    cells = [
        (recipe, name)
        for recipe in given.recipes
        for name in names
        if _TAKES_DISCRETE.get(recipe, False) in (None, TASKS[name].is_discrete)
    ]
    pool = ThreadPoolExecutor(given.jobs)
    try:
        jobs = {
            (who, *cell): [pool.submit(trained_return, given, who, *cell, s) for s in given.seeds]
            for who in given.contenders
            for cell in cells
        }
        returns = {key: [job.result() for job in own] for key, own in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    ends = {name: references(name) for name in dict.fromkeys(name for _, name in cells)}
    scores = {
        key: [(x - ends[key[2]][0]) / (ends[key[2]][1] - ends[key[2]][0]) for x in own]
        for key, own in returns.items()
    }
    labels = [who.partition("=")[0] for who in given.contenders]
    print("| recipe | task | random | good |", " | ".join(labels), "|")
    print("|---|---|--:|--:|" + "---|" * len(labels))
    for recipe in given.recipes:
        own = [name for each, name in cells if each == recipe]
        for name in own:
            seeds = (scores[who, recipe, name] for who in given.contenders)
            row = " | ".join(", ".join(f"{x:.2f}" for x in each) for each in seeds)
            print(f"| `{recipe}` | {name} | {ends[name][0]:.4g} | {ends[name][1]:.4g} | {row} |")
        pooled = ([x for name in own for x in scores[c, recipe, name]] for c in given.contenders)
        medians = " | ".join(f"**{statistics.median(each):.2f}**" for each in pooled)
        print(f"| `{recipe}` | **median** | | | {medians} |")


if __name__ == "__main__":
    one_run(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main()
