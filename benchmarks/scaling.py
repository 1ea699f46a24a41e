"""How collection scales on Ray, and what a batch costs: python benchmarks/scaling.py

It runs in a network namespace of its own, so it needs Linux, iproute2, and root or `unshare -r`.
"""

import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from loopback import leave_network, switches

from rlweave import OnlineRLContext, Task, tune_process
from rlweave.cluster.connection import Cluster
from rlweave.envs import make_env
from rlweave.middleware import collector
from rlweave.middleware.remote.collect import remote_collector
from rlweave.policies import PPOPolicy, SACPolicy
from rlweave.recipes import preset_config
from rlweave.recipes.parts.common import replay_updates
from rlweave.recipes.ppo import rollout_updates

WAIT, WORKERS, STEPS, ROUNDS = 0.005, 8, 128, 7
CPUS = 0.125  # a worker's; they mostly wait


class Waiting(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(WAIT)
        return self.env.step(action)


def timed(job: Callable[[], object], times: int) -> tuple[float, float]:
    """The median seconds of a call, and the mean that this process computes for one."""
    job()
    seconds, computed = [], time.process_time()
    for _ in range(times):
        began = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), (time.process_time() - computed) / times


def iteration_cost(step: Any, times: int) -> tuple[float, float]:
    with Task(OnlineRLContext()).use(step) as task:
        return timed(functools.partial(step, task.ctx), times)


def policy_for(kind: type, env_id: str, **options: Any) -> Any:
    with make_env(env_id) as env:
        return kind(env.observation_space, env.action_space, **options)


def scaling() -> None:
    slow = functools.partial(make_env, "CartPole-v1", wrappers=[Waiting])
    policy, speeds = policy_for(PPOPolicy, "CartPole-v1"), []
    print(f"A step waits {WAIT * 1e3:g} ms; each worker has one environment, for {STEPS} steps.\n")
    print("| workers | steps/s | × one worker | learner's CPU a round |\n|--:|--:|--:|--:|")
    for count in (1, WORKERS):
        step = remote_collector(policy, slow, workers=count, num_envs=count, steps=STEPS, cpus=CPUS)
        seconds, computed = iteration_cost(step, ROUNDS)
        speeds.append(speed := count * STEPS / seconds)
        print(f"| {count} | {speed:,.0f} | {speed / speeds[0]:.2f} | {computed * 1e3:.1f} ms |")


def batch_cost(recipe: str, kind: type, env_id: str, updates: Any, **changes: Any) -> None:
    """For one iteration of the recipe's preset, with one worker."""
    config = preset_config(recipe, env_id).merged(changes)
    policy = policy_for(kind, env_id, **config.policy_keywords())
    sizes = {"steps": config.collect_steps}
    here, collecting = iteration_cost(collector(policy, config.make_env(), **sizes), 200)
    remote = remote_collector(
        policy, config.make_env, workers=1, num_envs=config.num_envs, cpus=CPUS, **sizes
    )
    there, computed = iteration_cost(remote, 200)
    steps = collector(policy, config.make_env(), **sizes), *updates(config, policy)
    with Task(OnlineRLContext()).use(*steps) as task:
        ctx = task.run(max_train_iters=1)  # past the wait for a buffer to fill
        _, whole = timed(lambda: task.run(max_iterations=ctx.iteration + 1), 20)
    count, updating = config.num_envs * config.collect_steps, whole - collecting
    learner = computed + updating
    weights = sum(x.nbytes for x in policy.weights().values())
    times = " | ".join(f"{x * 1e3:.1f} ms" for x in (there - here, computed, updating))
    print(
        f"| `{recipe}` on {env_id} | {count} | {weights / 1e3:.0f} KB | {times} | "
        f"{count / learner:,.0f} | {count * WAIT / learner:.1f} |"
    )


def main() -> None:
    tune_process()
    with Cluster().reserve(WORKERS, CPUS):
        scaling()
        print(
            "\n| preset | steps a batch | weights | added delay | learner's CPU, *c* "
            "| updates, *u* | most steps/s | workers at 5 ms a step |\n|---|" + "--:|" * 7
        )
        zoos = {"collect_steps": 32, "batch_size": 256, "epochs": 20}
        batch_cost("ppo", PPOPolicy, "CartPole-v1", rollout_updates, **zoos)
        batch_cost("sac", SACPolicy, "Pendulum-v1", replay_updates)


if __name__ == "__main__":
    leave_network()
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(switches(Path(home)))
        main()
