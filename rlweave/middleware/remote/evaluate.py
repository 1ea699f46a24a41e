"""Scores a policy on a Ray worker, while training goes on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlweave.cluster.actors import Actors, Call, WorkerLost
from rlweave.framework import Middleware, middleware
from rlweave.framework.batch import as_arrays, as_batch
from rlweave.framework.options import Count, Fraction, Natural, check
from rlweave.framework.schedules import Cadence, one_unit
from rlweave.framework.tree import map_leaves
from rlweave.middleware.evaluate import EVAL_SEED_OFFSET, USUAL_CUT_OFF, checked_episodes, evaluator
from rlweave.middleware.remote.replica import (
    EnvFactory,
    PolicyFactory,
    Replica,
    factories,
    merge_report,
)
from rlweave.policies import Policy
from rlweave.policies.core.loading import take_snapshot

_COUNTERS = ("iteration", "env_step", "train_iter")


def remote_evaluator(
    policy: Any,
    make_env: EnvFactory,
    *,
    episodes: int = 10,
    env_steps: int | None = None,
    train_iters: int | None = None,
    iterations: int | None = None,
    num_envs: int = 1,
    seed: int = EVAL_SEED_OFFSET,
    stop_value: float | None = None,
    stop_success: float | None = None,
    deterministic: bool = True,
    max_episode_steps: int = USUAL_CUT_OFF,
    name: str | None = None,
    chooses_best: bool | None = None,
    make_policy: PolicyFactory | None = None,
    cpus: float = 1.0,
    address: str | None = None,
    timeout: float = 600.0,
) -> Middleware:
    """Send the weights to an `evaluator` on a worker each period, and report scores as they come.

    It takes the period itself, in place of `every`, because it must look for a score on each
    call. One evaluation runs at a time, and one that falls due meanwhile starts after it. The
    end of a run waits for both. The weights that earned the best score are the best policy.

    The other arguments are those of `evaluator` and `remote_collector`.

    The period is one of `env_steps`, `train_iters` and `iterations`. The worker calls
    `make_env(num_envs, seed=seed)`. `episodes`, `stop_value`, `stop_success`, `deterministic`,
    `max_episode_steps`, `name` and `chooses_best` are as for `evaluator`, and `make_policy`,
    `cpus`, `address` and `timeout` as for `remote_collector`.
    """
    periods = {"env_steps": env_steps, "train_iters": train_iters, "iterations": iterations}
    unit, period = one_unit("remote_evaluator", **periods)
    make_step = functools.partial(
        evaluator,
        episodes=checked_episodes(episodes, check("num_envs", num_envs, Count)),
        stop_value=check("stop_value", stop_value, float | None),
        stop_success=check("stop_success", stop_success, Fraction | None),
        deterministic=check("deterministic", deterministic, bool),
        max_episode_steps=check("max_episode_steps", max_episode_steps, Count),
        name=name,
        chooses_best=False,  # it is chosen here
    )
    build = factories(policy, make_env, make_policy)
    num_envs, seed = check("num_envs", num_envs, Count), check("seed", seed, Natural)

    def replica(index: int, generation: int) -> Replica:
        return Replica(build, make_step, num_envs, seed)

    actors = Actors("evaluator", replica, 1, cpus=cpus, address=address, timeout=timeout)
    chooses_best = (
        name is None if chooses_best is None else check("chooses_best", chooses_best, bool)
    )
    judge, cadence = _Judge(policy, actors, name, chooses_best), Cadence(unit, period)

    def finish(ctx: Any) -> None:
        judge.report(ctx, wait=True)
        if unit != "iterations" and not ctx.is_stopping and cadence.due(ctx):
            judge.begin(ctx, ctx.iteration)
            judge.report(ctx, wait=True)

    @middleware(
        reads=cadence.reads,
        writes=("eval_value", "eval_output.*", "best_eval_value", "best_policy", "metrics"),
        uses={"policy": policy, f"{name or 'eval'}_env": judge, "cadence": cadence},
        during=judge.during,
        on_finish=finish,
        detail=f"episodes={episodes}, {unit}={period}",
    )
    def remote_evaluator(ctx: Any) -> None:
        actors.start()
        judge.report(ctx, wait=False)
        if not judge.is_busy and not ctx.is_stopping and cadence.due(ctx):
            judge.begin(ctx, ctx.iteration + 1)

    return remote_evaluator


class _Judge:
    """Holds the weights that are being scored, so a lost worker or a resume loses no score."""

    def __init__(self, policy: Any, actors: Actors, name: str | None, chooses_best: bool) -> None:
        self._chooses_best = chooses_best
        self._policy, self._actors, self._name = policy, actors, name
        self._snapshot: dict[str, Any] | None = None
        self._call: Call | None = None

    @property
    def is_busy(self) -> bool:
        return self._snapshot is not None

    @contextmanager
    def during(self, ctx: Any) -> Iterator[None]:
        self._actors.start()
        yield

    def begin(self, ctx: Any, iteration: int) -> None:
        counters = {name: getattr(ctx, name, None) for name in _COUNTERS} | {"iteration": iteration}
        self._snapshot = (take_snapshot(self._policy) or {"weights": {}}) | counters
        self._send(self._snapshot)

    def _send(self, snapshot: dict[str, Any]) -> Call:
        weights = snapshot["weights"]
        weights = as_arrays(weights) if isinstance(self._policy, Policy) else weights
        self._call = self._actors.send(0, "run", self._actors.share(weights), {})
        return self._call

    def report(self, ctx: Any, *, wait: bool) -> None:
        while (snapshot := self._snapshot) is not None:
            call = self._call or self._send(snapshot)
            if not wait and not self._actors.first([call], wait=False):
                return
            self._call = None
            try:
                report = self._actors.receive(call)
            except WorkerLost:
                continue
            self._actors.succeeded(0)
            self._snapshot = None
            self._credit(ctx, report, snapshot)

    def _credit(self, ctx: Any, report: dict[str, Any], snapshot: dict[str, Any]) -> None:
        if unlogged := ctx.metrics.summary().get(f"{self._name or 'eval'}/return"):
            ctx.metrics.set(f"{self._name or 'eval'}/previous_return", unlogged.mean)
        for metric in report["metrics"]:
            ctx.metrics.set(metric, [])  # two scores must not be logged as their mean
        merge_report(ctx, report)
        for counter in ("env_step", "train_iter"):
            if snapshot[counter] is not None:
                ctx.metrics.set(f"{self._name or 'eval'}/{counter}", snapshot[counter])
        ctx.eval_value = value = report["eval_value"]
        ctx.eval_output = as_batch(map_leaves(np.copy, report["eval_output"]))
        if self._chooses_best and value >= ctx.best_eval_value:
            ctx.best_eval_value = value
            ctx.best_policy = snapshot | {"eval_value": value} if snapshot["weights"] else None

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot": self._snapshot}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._snapshot, self._call = state["snapshot"], None

    def close(self) -> None:
        self._actors.close()
