"""Collecting on Ray workers, in step with the learner or while it trains."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from rlweave.cluster.actors import Actors, Call, WorkerLost
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, middleware
from rlweave.framework.batch import as_batch
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Natural, Range, check, check_flag
from rlweave.framework.schedules import one_unit
from rlweave.framework.tree import first_leaf, map_leaves
from rlweave.middleware.collect import (
    TRANSITION_FIELDS,
    collector,
    forget_collection,
    normalizers_of,
)
from rlweave.middleware.remote.replica import (
    EnvFactory,
    PolicyFactory,
    Replica,
    factories,
    merge_report,
    weights_to_send,
)
from rlweave.middleware.rollout_log import InfoLog
from rlweave.policies import Policy
from rlweave.policies.nn.moments import Moments

Report = dict[str, Any]  # what `Replica.run` returns
_Workers = Annotated[int, Range("at least 1 and at most 10,000", 1, 10_000)]


def remote_collector(
    policy: Any,
    make_env: EnvFactory,
    *,
    workers: int,
    num_envs: int,
    steps: int | None = None,
    episodes: int | None = None,
    random_steps: int = 0,
    info_keys: Sequence[str] = (),
    log_info: Sequence[str] = (),
    seed: int = 0,
    asynchronous: bool = False,
    max_lag: int | None = None,
    make_policy: PolicyFactory | None = None,
    make_collector: Callable[..., Middleware] = collector,
    context: type[OnlineRLContext] = OnlineRLContext,
    cpus: float = 1.0,
    address: str | None = None,
    timeout: float = 600.0,
) -> Middleware:
    """Give each call what `collector` would get from `num_envs` environments, from Ray workers.

    `steps`, `episodes`, `random_steps`, `info_keys` and `log_info` are as for `collector`.

    Args:
        make_env: Called on each worker as `make_env(num_envs, seed=…)`.
        asynchronous: If false, the workers share the environments, and collect with the
            current weights while the learner waits. If true, each has `num_envs` of its own
            and collects while the learner trains, and a call takes one worker's batch.
        max_lag: The most calls between the sending of weights and the use of the batch that
            they collected; by default twice the workers.
        make_policy: For a policy with a class or networks of your own. Called on each worker
            as `make_policy(observation_space, action_space, seed=…)`.
        make_collector: Called on each worker as `collector` is; add your own middleware in it.
        context: The class of the workers' contexts, if that middleware needs more fields.
        cpus: What each worker reserves; it may be a fraction of one.
        address: HOST:PORT of a Ray cluster, or "auto". Without one, a local cluster starts.
        timeout: Seconds that a worker may take to start, or to collect one batch.
    """
    unit, count = one_unit("remote_collector", steps=steps, episodes=episodes)
    workers, num_envs = check("workers", workers, _Workers), check("num_envs", num_envs, Count)
    seed, max_lag = check("seed", seed, Natural), check("max_lag", max_lag, Natural | None)
    asynchronous = check_flag("asynchronous", asynchronous)
    settings = {f"{unit} (collect_{unit})": count, "num_envs": num_envs}
    require_room(64 * count * (num_envs if steps else 1), "a collection", settings)
    if max_lag is not None and not asynchronous:
        raise ConfigError("max_lag is for asynchronous collection; leave it out, or turn that on")
    sizes, counts = [num_envs] * workers, [count] * workers
    if not asynchronous:
        sizes = _shares("environments", "num_envs", num_envs, workers)
        counts = _shares("episodes", "the episodes", count, workers) if episodes else counts
    options = {"random_steps": check("random_steps", random_steps, Natural), "info_keys": info_keys}
    build = factories(policy, make_env, make_policy)

    def replica(index: int, generation: int) -> Replica:
        make_step = functools.partial(make_collector, **{unit: counts[index]}, **options)
        own_seed = worker_seed(seed, generation * workers + index)
        if log_info:
            return InfoReplica(log_info, build, make_step, sizes[index], own_seed, context)
        return Replica(build, make_step, sizes[index], own_seed, context)

    actors = Actors("worker", replica, workers, cpus=cpus, address=address, timeout=timeout)
    planned = [size * (steps or 0) for size in sizes]
    team = _InStep(policy, actors, planned)
    if asynchronous:
        team = _Ahead(policy, actors, planned, 2 * workers if max_lag is None else max_lag)
    log = InfoLog(log_info) if log_info else None
    field = "episodes" if episodes else "trajectories"

    @middleware(
        reads=("collect_kwargs", "env_parameters"),
        writes=("env_step", "env_episode", "metrics", *(f"{field}.{x}" for x in TRANSITION_FIELDS)),
        uses={"policy": policy, "workers": team, "info_log": log},
        on_finish=log.report if log else None,
        during=team.during,
        detail=f"{unit}={count}, workers={workers}" + ", asynchronous" * asynchronous,
    )
    def remote_collector(ctx: OnlineRLContext) -> None:
        reports = team.collect(ctx)
        forget_collection(ctx)
        for report in reports:
            if log and "info_seen" in report:
                log.see(*report["info_seen"], episodes=report["env_episodes"])
        # Both copy, so nothing is left in the object store's read-only memory.
        if episodes:
            whole = [episode for report in reports for episode in report["episodes"]]
            ctx.episodes = [as_batch(map_leaves(np.copy, episode)) for episode in whole]
        else:
            parts = [report["trajectories"] for report in reports]
            ctx.trajectories = map_leaves(lambda *x: np.concatenate(x, axis=1), *parts)
        if isinstance(policy, Policy) and "action_mask" in (whole if episodes else parts)[0]:
            policy.masked.fill_(True)  # as if it had collected these itself
        if replaced := sum(actors.generations):
            ctx.metrics.set("workers/replaced", replaced)

    return remote_collector


class InfoReplica(Replica):
    """Also reports which keys `info` has had, so that it is the learner that warns, and once."""

    def __init__(self, keys: Sequence[str], build: Any, make_step: Any, *others: Any) -> None:
        self._log = InfoLog(keys, warns=False)
        super().__init__(build, functools.partial(make_step, log_info=self._log), *others)

    def run(self, weights: dict[str, Any], fields: dict[str, Any]) -> Report:
        return super().run(weights, fields) | {"info_seen": self._log.seen()}


def _shares(what: str, option: str, total: int, workers: int) -> list[int]:
    if total < workers:
        raise ConfigError(f"{workers} workers cannot share {total} {what}; raise {option}")
    return [total // workers + (index < total % workers) for index in range(workers)]


def worker_seed(seed: int, number: int) -> int:
    """The seed of a run's `number`th worker. No two share episodes, or the ids of episodes."""
    return 2**30 + int(np.random.SeedSequence(seed).generate_state(1)[0]) % 2**29 + number


class _InStep:
    """All workers collect with the same weights, and their reports count in their order."""

    def __init__(self, policy: Any, actors: Actors, planned: list[int]) -> None:
        self._policy, self._actors, self._planned = policy, actors, planned
        self._unloaded: list[Any] | None = None  # the workers' saved states, until they run
        self._obs: Any = None

    @contextmanager
    def during(self, ctx: OnlineRLContext) -> Iterator[None]:
        self._start()
        yield

    def _start(self) -> None:
        self._actors.start()
        if (states := self._unloaded) is not None:
            self._actors.ask_all("load_state_dict", lambda index: [states[index]])
            self._unloaded = None

    def collect(self, ctx: OnlineRLContext) -> list[Report]:
        self._start()
        weights = self._weights()
        reports = self._actors.ask_all(
            "run", lambda index: (weights, _fields(ctx, sum(self._planned[:index])))
        )
        for index, report in enumerate(reports):
            self._count(ctx, index, report)
        return reports

    def _weights(self) -> Any:
        if normalizers := normalizers_of(self._policy):
            # The statistics move on as they would before a step here. Only while there are
            # none do the observations matter.
            if self._obs is None or normalizers[0].moments.count < 2:
                seen = self._actors.ask_all("obs", lambda index: ())
                self._obs = map_leaves(lambda *parts: np.concatenate(parts), *seen)
            self._policy.observe(self._obs, np.zeros(len(first_leaf(self._obs)), bool))
        return self._actors.share(weights_to_send(self._policy))

    def _count(self, ctx: OnlineRLContext, index: int, report: Report) -> None:
        self._actors.succeeded(index)
        merge_report(ctx, report)
        for normalizer, state in zip(normalizers_of(self._policy), report["moments"], strict=True):
            seen = Moments(normalizer.mean.shape)
            seen.load_state_dict(state)
            normalizer.moments.merge(seen)

    def state_dict(self) -> dict[str, Any]:
        states = self._unloaded
        if states is None and self._actors.is_started:
            states = self._actors.ask_all("state_dict", lambda index: ())
        return {"states": states, "generations": list(self._actors.generations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actors.rewind(state["generations"])
        self._unloaded = state["states"]

    def close(self) -> None:
        self._actors.close()


def _fields(ctx: OnlineRLContext, steps_before: int) -> dict[str, Any]:
    """A worker counts on from the steps of those before it, so `random_steps` stays a total."""
    names = ("iteration", "train_iter", "env_episode", "collect_kwargs", "env_parameters")
    return {"env_step": ctx.env_step + steps_before, **{x: getattr(ctx, x) for x in names}}


@dataclass
class _Order:
    """A batch that a worker has been asked for."""

    index: int
    turn: int  # the collector's calls until then
    train_iter: int
    report: Report | None = None  # once it has been fetched
    call: Call | None = None


def may_go_next(turns: Sequence[int], now: int, max_lag: int) -> int:
    """How many of the oldest orders could be taken now, and leave time for all the others."""
    tight = (place + 1 for place, turn in enumerate(turns) if now + place >= turn + max_lag)
    return next(tight, len(turns))


class _Ahead(_InStep):
    """Each worker collects one batch ahead, and then waits until the learner has taken it.

    No batch is thrown away for its age. The learner waits for one that would grow too old.
    """

    def __init__(self, policy: Any, actors: Actors, planned: list[int], max_lag: int) -> None:
        super().__init__(policy, actors, planned)
        self._max_lag, self._turn = max_lag, 0
        self._orders: list[_Order] = []  # oldest first
        self._queue = list(range(len(planned)))  # the workers without an order, longest idle first

    def collect(self, ctx: OnlineRLContext) -> list[Report]:
        self._start()
        order = None
        while order is None or order.report is None:
            self._give_orders(ctx, self._max_lag + 1)
            order = self._next_order()
            self._fetch(order)
        self._retire(order)
        self._count(ctx, order.index, order.report)
        ctx.metrics.add("workers/lag", self._turn - order.turn)
        ctx.metrics.add("workers/lag_updates", ctx.train_iter - order.train_iter)
        self._give_orders(ctx, self._max_lag)
        self._turn += 1
        return [order.report]

    def _give_orders(self, ctx: OnlineRLContext, most: int) -> None:
        if not self._queue or len(self._orders) >= most:
            return
        # A worker that is still starting would hold the learner up, so it is the last resort.
        idle = [index for index in self._queue if self._actors.is_built(index)]
        idle = idle or ([] if self._orders else self._queue[:1])
        weights = self._weights() if idle else None
        for index in idle[: most - len(self._orders)]:
            fields = _fields(ctx, sum(self._planned[order.index] for order in self._orders))
            call = self._actors.send(index, "run", weights, fields)
            self._orders.append(_Order(index, self._turn, ctx.train_iter, call=call))
            self._queue.remove(index)

    def _next_order(self) -> _Order:
        turns = [order.turn for order in self._orders]
        orders = self._orders[: may_go_next(turns, self._turn, self._max_lag)]
        if fetched := [order for order in orders if order.report]:
            return fetched[0]
        first = self._actors.first([order.call for order in orders if order.call])
        return next((order for order in orders if order.call is first), orders[0])

    def _fetch(self, order: _Order) -> None:
        if order.report is None and order.call:
            with suppress(WorkerLost):
                order.report = self._actors.receive(order.call)
            if order.report is None:
                self._retire(order)

    def _retire(self, order: _Order) -> None:
        self._orders = [other for other in self._orders if other is not order]
        self._queue.append(order.index)

    def state_dict(self) -> dict[str, Any]:
        """With the batches that are under way, which the workers' environments have played."""
        for order in list(self._orders):
            self._fetch(order)
        orders = [(x.index, x.turn, x.train_iter, x.report) for x in self._orders]
        return super().state_dict() | {
            "orders": orders,
            "turn": self._turn,
            "queue": [*self._queue],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._orders = [_Order(*saved) for saved in state["orders"]]
        self._turn, self._queue = state["turn"], list(state["queue"])
