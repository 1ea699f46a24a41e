"""Ray actors that each build one object from a factory, and are replaced when they are lost."""

import io
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from random import Random
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from rlweave.cluster.connection import Cluster
from rlweave.framework.context import Context
from rlweave.framework.errors import (
    ClusterError,
    ConfigError,
    RlweaveError,
    RlweaveWarning,
    StateError,
)
from rlweave.framework.options import Positive, check
from rlweave.framework.process import tune_process

_MOST_LOSSES = 3  # in a row, of one worker
_CLOSE_SECONDS = 5.0


class _FactoryPickler(cloudpickle.Pickler):
    """A worker's copy of a live object would drift from the original, and nobody would know."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is not ModuleType and isinstance(value, ModuleType):  # such as `middleware`
            return import_module, (value.__name__,)
        is_env = hasattr(kind, "step") and hasattr(kind, "reset")
        is_random = kind.__name__ == "Generator" or kind in (Random, np.random.RandomState)
        if hasattr(kind, "state_dict") or is_env or is_random or isinstance(value, Context):
            raise ConfigError(
                f"a factory for the workers holds a live {kind.__name__}, and each worker would "
                "get a copy of its own; build it inside the factory"
            )
        return super().reducer_override(value)


def sealed(factory: Callable[..., Any]) -> bytes:
    """`factory` as it is now, ready to send."""
    file = io.BytesIO()
    try:
        _FactoryPickler(file).dump(factory)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"a factory for the workers cannot be sent ({error}); build that inside the factory"
        ) from error
    return file.getvalue()


class _Host:
    """The actor. Each answer is a result or one of our own errors, and our own warnings."""

    def __init__(self) -> None:
        self._object: Any = None

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        with warnings.catch_warnings(record=True) as caught:
            try:
                owner = self if method in ("build", "close") else self._object
                result = getattr(owner, method)(*arguments)
            except RlweaveError as error:
                result = error
        for other in (w for w in caught if w.category is not RlweaveWarning):
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
        return result, [str(w.message) for w in caught if w.category is RlweaveWarning]

    def build(self, factory: bytes, threads: int, paths: list[str], *arguments: Any) -> None:
        self.close()
        sys.path += [path for path in paths if path not in sys.path]  # for the user's modules
        tune_process(threads=threads)
        try:
            build = pickle.loads(factory)
        except ImportError as error:
            raise ConfigError(f"{error}; install your code on every node") from error
        self._object = build(*arguments)

    def close(self) -> None:
        held, self._object = self._object, None
        if held is not None:
            held.close()


@dataclass(frozen=True)
class Call:
    """A request that a worker has been sent."""

    index: int
    ref: Any
    sent_at: float
    generation: int


class WorkerLost(Exception):
    """The call will never be answered. The worker's replacement is already starting."""


class Actors:
    """`count` workers, each holding `factory(index, generation)`. None runs before `start`.

    A worker's generation counts how often it has been replaced.
    """

    def __init__(
        self,
        role: str,
        factory: Callable[[int, int], Any],
        count: int,
        *,
        cpus: float,
        address: str | None,
        timeout: float,
    ) -> None:
        self._cpus, self._timeout = (
            check("cpus", cpus, Positive),
            check("timeout", timeout, Positive),
        )
        if self._cpus < 1e-4 or (self._cpus > 1 and self._cpus % 1):
            raise ConfigError(
                f"a worker takes a whole number of CPUs, or from 0.0001 to 1 of one, not {cpus}"
            )
        self.generations = [0] * count
        self._role, self._factory = role, sealed(factory)
        self._cluster = Cluster(address).reserve(count, self._cpus)
        self._ray: Any = None
        self._actors: dict[int, Any] = {}
        self._building: dict[int, Call] = {}
        self._losses = [0] * count
        self._is_closed = False

    @property
    def is_started(self) -> bool:
        return self._ray is not None

    def start(self) -> None:
        """Connect, and have the workers begin to build. It does not wait for them."""
        self._require_open()
        if not self.is_started:
            self._ray = self._cluster.connect()
            for index in range(len(self.generations)):
                self._launch(index)

    def rewind(self, generations: Sequence[int]) -> None:
        """Have each worker build its object afresh, as that generation."""
        if len(generations) != len(self.generations):
            raise StateError(f"it had {len(generations)} workers, not {len(self.generations)}")
        self.generations = list(generations)
        for index in self._actors:
            self._build(index)

    def _launch(self, index: int) -> None:
        # Spread out, they lose less to one node's failure.
        kind = self._ray.remote(num_cpus=self._cpus, scheduling_strategy="SPREAD")(_Host)
        self._actors[index] = kind.remote()
        self._build(index)

    def _build(self, index: int) -> None:
        threads, generation = max(1, int(self._cpus)), self.generations[index]
        arguments = self._factory, threads, list(sys.path), index, generation
        self._building[index] = self.send(index, "build", *arguments)

    def share(self, value: Any) -> Any:
        """Put a value in the object store once, to send to several workers."""
        return self._ray.put(value)

    def send(self, index: int, method: str, *arguments: Any) -> Call:
        """Start a call of a method of that worker's object. Its calls run in order."""
        self._require_open()
        ref = self._actors[index].call.remote(method, *arguments)
        return Call(index, ref, time.monotonic(), self.generations[index])

    def first(self, calls: Sequence[Call], *, wait: bool = True) -> Call | None:
        """The first of `calls` that is answered or overdue."""
        refs, oldest = [call.ref for call in calls], min(calls, key=lambda call: call.sent_at)
        ready, _ = self._ray.wait(refs, num_returns=len(refs), timeout=0)
        if not ready and wait:
            ready, _ = self._ray.wait(refs, timeout=self._seconds_left(oldest))
        overdue = None if self._seconds_left(oldest) else oldest
        return next((call for call in calls if call.ref in ready), overdue)

    def _seconds_left(self, call: Call) -> float:
        return max(0.0, call.sent_at + self._timeout - time.monotonic())

    def is_built(self, index: int) -> bool:
        """Whether the worker could start on a call now."""
        if (call := self._building.get(index)) and self.first([call], wait=False):
            with suppress(WorkerLost):
                self.receive(call)
        return index not in self._building

    def receive(self, call: Call) -> Any:
        """Wait for the result. If the worker dies or hangs, replace it and raise `WorkerLost`."""
        self._require_open()
        index, errors = call.index, self._ray.exceptions
        if call.generation != self.generations[index]:
            raise WorkerLost
        building, who = self._building.get(index), f"{self._role} {index}"
        if building and building is not call:
            self.receive(building)  # its error is the cause of any in this call
        try:
            result, notes = self._ray.get(call.ref, timeout=max(1.0, self._seconds_left(call)))
        except errors.RayTaskError:
            raise  # from the user's own code, with its traceback
        except errors.GetTimeoutError:
            if call is building:
                raise ClusterError(
                    f"{who} has not started after {self._timeout:g} s; see that a node has "
                    f"{self._cpus:g} CPUs free, or raise the workers' timeout"
                ) from None
            raise self._replace(index, f"gave no answer in {self._timeout:g} s") from None
        except errors.RayError as error:
            raise self._replace(index, "died", error) from error
        for note in notes:
            warnings.warn(f"{who}: {note}", RlweaveWarning, stacklevel=2)
        if isinstance(result, RlweaveError):
            raise type(result)(f"{who}: {result}")
        if call is building:
            del self._building[index]
        return result

    def succeeded(self, index: int) -> None:
        """Note that the worker has done real work, so that its earlier losses are forgiven."""
        self._losses[index] = 0

    def _replace(self, index: int, fate: str, cause: Exception | None = None) -> WorkerLost:
        self._ray.kill(self._actors[index])
        self._losses[index] += 1
        if self._losses[index] >= _MOST_LOSSES:
            fix = f"Ray says: {cause}" if cause else "Fix it, or raise the workers' timeout"
            raise ClusterError(f"{self._role} {index} {fate}, {_MOST_LOSSES} times in a row. {fix}")
        message = f"{self._role} {index} {fate}; a new one starts as soon as a node has room"
        warnings.warn(message, RlweaveWarning, stacklevel=3)
        self.generations[index] += 1
        self._launch(index)
        return WorkerLost()

    def ask_all(self, method: str, arguments: Callable[[int], Sequence[Any]]) -> list[Any]:
        """Each worker's result, in their order. A replacement is asked again."""
        calls = [self.send(index, method, *arguments(index)) for index in self._actors]
        results: list[Any] = []
        while (index := len(results)) < len(calls):
            try:
                results.append(self.receive(calls[index]))
            except WorkerLost:
                calls[index] = self.send(index, method, *arguments(index))
        return results

    def _require_open(self) -> None:
        if self._is_closed:
            raise ClusterError(
                "the workers are closed, as they are after a task's `with` block; use them inside "
                "the block, or build the pipeline again"
            )

    def close(self) -> None:
        """End the workers, and the cluster if it was started for them."""
        actors, self._actors, self._is_closed = list(self._actors.values()), {}, True
        try:
            if actors and self._ray.is_initialized():
                closing = [actor.call.remote("close") for actor in actors]
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
                for actor in actors:
                    self._ray.kill(actor)
        finally:
            self._cluster.close()
