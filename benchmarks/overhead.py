"""What the Task costs a middleware call, and how replay scales: python benchmarks/overhead.py"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rlweave import OnlineRLContext, Task, tune_process
from rlweave.data import PrioritizedReplayBuffer
from rlweave.recipes import RECIPES, load_config

ROUNDS = 15


def in_turns(jobs: dict[Any, Callable[[], object]]) -> dict[Any, float]:
    """Each job's median seconds. They take turns, so that a change in load falls on all."""
    times: dict[Any, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def dispatch() -> None:
    def job(length: int) -> Callable[[], object]:
        task = Task(OnlineRLContext()).use(*[lambda ctx: None] * length)
        return lambda: task.run(max_iterations=task.ctx.iteration + 20_000)

    micro = {n: t / 20_000 * 1e6 for n, t in in_turns({n: job(n) for n in (6, 106)}).items()}
    print(f"each further middleware: {(micro[106] - micro[6]) / 100:.2f} µs")
    print(f"six middleware, with the iteration's own cost: {micro[6] / 6:.2f} µs each")


def training(folder: Path) -> None:
    """`dqn-cartpole`, with a buffer that is full of copies of its first transitions."""

    def job(size: int, prioritized: bool) -> Callable[[], object]:
        config = load_config(Path(__file__).parent / "workloads" / "dqn-cartpole.toml")
        config = config.merged({"buffer_size": size, "prioritized": prioritized, "compile": True})
        recipe = RECIPES["dqn"].build(config, folder / f"{size}-{prioritized}")
        # Without the checkpointer, which would save the buffer after each short timed run.
        task = Task(recipe.ctx).use(*recipe.steps[:-1])
        task.run(max_env_steps=10_000)
        buffer = task.objects["buffer"]
        first = buffer[:]
        while len(buffer) < size:
            buffer.push(first)
        return lambda: task.run(max_env_steps=task.ctx.env_step + 2_000)

    for prioritized in (False, True):
        seconds = in_turns({size: job(size, prioritized) for size in (100_000, 1_000_000)})
        speeds = ", ".join(f"{2_000 / t:,.0f} at {size:,}" for size, t in seconds.items())
        print(f"steps a second, {'prioritised' if prioritized else 'uniform'}: {speeds}")


def priorities() -> None:
    def job(size: int) -> Callable[[], object]:
        buffer, rng = PrioritizedReplayBuffer(size), np.random.default_rng(0)
        buffer.push({"reward": np.zeros(size, np.float32)})
        buffer.update_priorities(np.arange(size), errors := rng.exponential(size=size))
        return lambda: [
            buffer.update_priorities(buffer.sample(256).slot, errors[:256]) for _ in range(100)
        ]

    for size, seconds in in_turns({10**k: job(10**k) for k in (3, 4, 5, 6)}).items():
        print(f"sample and update 256 priorities among {size:,}: {seconds * 1e4:.0f} µs")


if __name__ == "__main__":
    tune_process()
    dispatch()
    priorities()
    with tempfile.TemporaryDirectory() as runs:
        training(Path(runs))
