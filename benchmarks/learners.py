"""Two learners against one, on the same environments and minibatches in all.

    python -m benchmarks.learners [WORKLOAD…]

It starts its two processes itself, in a network with only loopback, so it needs root. "Apart" is
the two halves of the work side by side with nothing shared: the most that this machine can give.
"""

import os
import statistics
import subprocess
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.loopback import leave_network
from rlweave import OnlineRLContext, Task
from rlweave.framework import tune_process
from rlweave.middleware import several_learners
from rlweave.policies import PPOPolicy
from rlweave.recipes import preset_config
from rlweave.recipes.parts.common import collecting
from rlweave.recipes.ppo import rollout_updates

# The environment, how it is stepped, and in all: environments, steps in each, a minibatch, epochs.
WORKLOADS = {
    "large": ("Pendulum-v1", "tensor", 4096, 24, 24_576, 5),  # the usual sizes for legged robots
    "medium": ("Pendulum-v1", "tensor", 512, 24, 3072, 5),
    "cheetah": ("HalfCheetah-v5", "separate", 16, 256, 1024, 5),
    "small": ("HalfCheetah-v5", "separate", 8, 128, 128, 10),
}


def task_for(workload: Any, parts: int) -> Task[OnlineRLContext]:
    env_id, vector, envs, steps, batch, epochs = workload
    config: Any = preset_config("ppo", env_id, preset="none").merged(
        {"vector": vector, "num_envs": envs // parts, "batch_size": batch // parts}
        | {"epochs": epochs, "normalize_rewards": True}
        | {"policy": {"hidden_sizes": (512, 256, 128), "normalize_observations": True}}
    )
    env = config.make_env()
    policy = PPOPolicy(env.observation_space, env.action_space, **config.policy_keywords())
    collect = collecting(config, policy, env, steps=steps)
    return Task(OnlineRLContext()).use(collect, *rollout_updates(config, policy))


def seconds(task: Task[Any] | None) -> float:
    """Of one iteration, until both processes are through it."""
    dist.barrier()
    start = time.perf_counter()
    if task:
        task.run(max_iterations=task.ctx.iteration + 1)
    dist.barrier()
    return time.perf_counter() - start


def measure(is_first: bool) -> None:
    tune_process()
    for name in sys.argv[1:] or WORKLOADS:
        workload = WORKLOADS[name]
        one = task_for(workload, 1) if is_first else None
        tasks = one, several_learners(task_for(workload, 2)), task_for(workload, 2)
        warm_up, count = (0, 2) if name == "large" else (1, 5)  # a round of that takes a minute
        rounds = [[seconds(task) for task in tasks] for _ in range(warm_up + count)][warm_up:]
        alone, together, apart = map(statistics.median, zip(*rounds, strict=True))
        steps = workload[2] * workload[3]
        figures = f"{steps / alone:,.0f} | {steps / together:,.0f} | {alone / together:.2f}"
        print(f"| {name} | {figures} | {alone / apart:.2f} |", flush=True)
    for size in (1, 350_000):
        values, start = torch.zeros(size), time.perf_counter()
        for _ in range(200):
            dist.all_reduce(values)
        print(f"a sum of {size:,} numbers: {(time.perf_counter() - start) * 5:.2f} ms")


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure(os.environ["RANK"] == "0")
        sys.exit()
    leave_network()
    print("| workload | one learner, steps/s | two | × | apart, × |", flush=True)
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.learners", *sys.argv[1:]]
    both = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, stdout=output)
        for rank, output in (("0", None), ("1", subprocess.DEVNULL))
    ]
    sys.exit(max(abs(each.wait()) for each in both))
