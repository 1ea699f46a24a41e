"""Trains one library on one workload, a turn at a time, for `speed.py`.

After its warm-up, and after each turn, it prints a line of JSON and waits for the number of steps
in its next turn. Only the library under test is imported.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from variants import VARIANTS

WORKLOADS = Path(__file__).parent / "workloads"


class Turns:
    def __init__(self, warm_up: int) -> None:
        self.goal, self._last, self._began = warm_up, (0, 0), time.perf_counter()

    def end(self, steps: int, updates: int) -> None:
        """Report the turn, given the totals so far, and wait for the next. Exits at the last."""
        result = {
            "seconds": time.perf_counter() - self._began,
            "steps": steps - self._last[0],
            "updates": updates - self._last[1],
            "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        print("turn", json.dumps(result), flush=True)
        self.goal = steps + int(sys.stdin.readline() or sys.exit())
        self._last, self._began = (steps, updates), time.perf_counter()


# Trains up to a total of steps, and returns the steps and updates really made so far.
Trainer = Callable[[int], tuple[int, int]]


def run_rlweave(file: Path, variant: str, threads: int, device: str, turns: Turns) -> None:
    """One run of the stock recipe, as `rlweave train --config FILE` builds it."""
    from rlweave import tune_process
    from rlweave.recipes import RECIPES, load_config

    def take_turns(ctx: Any) -> None:
        if ctx.env_step >= turns.goal:
            ctx.metrics.summary()  # it waits for a GPU
            turns.end(ctx.env_step, ctx.train_iter)

    variant, _, change = variant.partition("+")
    if change:
        VARIANTS[change]()
    precision = "bfloat16" if variant == "bf16" else "float32"
    changes = {"compile": variant != "eager", "device": device, "policy": {"precision": precision}}
    tune_process(threads=threads)
    with tempfile.TemporaryDirectory() as folder:
        recipe = RECIPES[settings_of(file)["recipe"]]
        recipe.build(load_config(file).merged(changes), Path(folder)).use(take_turns).run()


def peer_trainer(settings: dict[str, Any], library: str, threads: int, device: str) -> Trainer:
    os.environ["JAX_PLATFORMS"] = "cpu" if device == "cpu" else f"{device},cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the others need the GPU's memory too
    if library == "sbx" and device == "cpu":  # XLA sizes its thread pool by the cores it may use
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
    if recipe == "crossq":
        sizes = settings["policy"]
        shapes = {"pi": sizes["hidden_sizes"], "qf": sizes["critic_hidden_sizes"]}
        options["policy_kwargs"]["net_arch"] = shapes
    package = "sb3_contrib" if recipe in ("tqc", "crossq") else "stable_baselines3"
    name = "CrossQ" if recipe == "crossq" else recipe.upper()
    algorithm = getattr(__import__("sbx" if library == "sbx" else package), name)
    env = make_vec_env(settings["env"], settings["num_envs"], seed=0)
    options["device"] = device if library == "sb3" else "cpu"  # SBX's is for its buffer
    model = algorithm("MlpPolicy", env, batch_size=batch_size, seed=0, **options)

    def train(total: int) -> tuple[int, int]:
        model.learn(total - model.num_timesteps, reset_num_timesteps=False)
        if library == "sbx":  # JAX returns before its work is done
            import jax

            jax.block_until_ready(jax.live_arrays())
        return model.num_timesteps, model._n_updates * updates_per_count

    return train


def rejax_trainer(settings: dict[str, Any], threads: int) -> Trainer:
    """A whole turn is one XLA program, with gymnax's version of the task."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import jax
    from rejax import PPO

    rows = settings["num_envs"] * settings["collect_steps"]
    minibatches, policy = rows // settings["batch_size"], settings["policy"]
    algorithm = PPO.create(
        env=settings["env"],
        num_envs=settings["num_envs"],
        num_steps=settings["collect_steps"],
        num_epochs=settings["epochs"],
        num_minibatches=minibatches,
        learning_rate=policy["learning_rate"],
        agent_kwargs={"hidden_layer_sizes": tuple(policy["hidden_sizes"]), "activation": "tanh"},
    )
    state, done = algorithm.init_state(jax.random.PRNGKey(0)), 0
    run = jax.jit(
        lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: algorithm.train_iteration(y), x)
    )

    def train(total: int) -> tuple[int, int]:
        nonlocal state, done
        state, done = jax.block_until_ready(run(state, (total - done) // rows)), total
        return total, total // rows * settings["epochs"] * minibatches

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
    parser.add_argument("contender", help="a key of speed.NAMES, or eager+VARIANT")
    parser.add_argument("threads", type=int)
    parser.add_argument("device")
    parser.add_argument("warm_up", type=int)
    given = parser.parse_args()
    folder, turns = WORKLOADS, Turns(given.warm_up)
    if given.contender.startswith("old-"):  # another commit's library and workloads
        sys.path.insert(0, os.environ["OLD_RLWEAVE"])
        folder, given.contender = Path(sys.path[0], "benchmarks/workloads"), given.contender[4:]
    file = folder / f"{given.workload}.toml"
    if given.contender == "env":
        train = environment_trainer(settings_of(file))
    elif given.contender.startswith("rsl"):
        import torch
        from springs import run_rsl_rl

        torch.set_num_threads(given.threads)
        return run_rsl_rl(settings_of(file), given.contender != "rsl", given.device, turns.end)
    elif given.contender == "rejax":
        train = rejax_trainer(settings_of(file), given.threads)
    elif given.contender in ("sb3", "sbx"):
        train = peer_trainer(settings_of(file), given.contender, given.threads, given.device)
    else:
        return run_rlweave(file, given.contender, given.threads, given.device, turns)
    while True:
        turns.end(*train(turns.goal))


if __name__ == "__main__":
    main()
