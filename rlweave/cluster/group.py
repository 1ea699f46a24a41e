"""The processes that torchrun has started, and what they say to each other.

Plain values and tensors on the CPU go through gloo, and tensors on a GPU through NCCL.
"""

import atexit
import os
import time
import uuid
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlweave.framework.errors import ClusterError, WiringError
from rlweave.framework.options import Positive, check

T = TypeVar("T")
USUAL_TIMEOUT = 1_800.0  # the others wait for as long as the first one evaluates
_WIDTH = 4  # every message is as long, so that one which is out of turn can be read and reported


def learner_count() -> int:
    """How many processes train together: 1, unless torchrun or its like has started this one."""
    is_joined = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if is_joined else int(os.environ.get("WORLD_SIZE") or 1)


class Group:
    """Every process must make the same calls, in the same order. The first one leads."""

    def __init__(self, timeout: float = USUAL_TIMEOUT) -> None:
        self._timeout = timedelta(seconds=check("timeout", timeout, Positive))
        try:
            if not dist.is_initialized():
                store, rank, size = next(dist.rendezvous("env://", timeout=self._timeout))
                store = _of_this_attempt(store, rank, size, self._timeout)
                how: Any = {"store": store, "rank": rank, "world_size": size}
                dist.init_process_group("gloo", timeout=self._timeout, **how)
                atexit.register(_leave)
            self._channels = {"cpu": dist.new_group(backend="gloo", timeout=self._timeout)}
        except (RuntimeError, ValueError, TimeoutError) as error:
            raise ClusterError(
                f"the learners cannot reach each other ({_gist(error)}); start them with torchrun, "
                "and on several machines set GLOO_SOCKET_IFNAME to the interface that joins them"
            ) from error
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_leader = self.rank == 0

    def open(self, device: torch.device) -> None:
        """Prepare for tensors on this device."""
        if device.type not in self._channels:
            torch.accelerator.set_device_index(device)
            backend = dist.get_default_backend_for_device(device)
            self._channels[device.type] = dist.new_group(backend=backend, timeout=self._timeout)

    def add_up(self, tensor: Tensor) -> None:
        """Replace it by its sum over the processes. On a GPU the host does not wait for that."""
        self._call(dist.all_reduce, tensor, group=self._channels[tensor.device.type])

    def copy_leaders(self, tensor: Tensor) -> None:
        self._call(dist.broadcast, tensor, 0, group=self._channels[tensor.device.type])

    def exchange(self, occasion: str, *numbers: float) -> np.ndarray:
        """Each process's numbers, as [process, number]. All must be at the same `occasion`."""
        own, table = np.zeros((2, self.size, 1 + _WIDTH))
        own[:, : 1 + len(numbers)] = zlib.crc32(occasion.encode()), *numbers
        # In one step, where a sum would go round all the processes twice.
        both = map(torch.from_numpy, (table, own))
        self._call(dist.all_to_all_single, *both, group=self._channels["cpu"])
        if (table[:, 0] != table[0, 0]).any():
            raise WiringError(
                f"learner {self.rank} has reached {occasion}, and another has not. Collecting, "
                "training, evaluating and saving must be decided alike in all of them: by the "
                "context's counters, and not by one learner's own data"
            )
        return table[:, 1 : 1 + len(numbers)]

    def gather(self, occasion: str, value: T) -> list[T]:
        """Each process's value, which is pickled."""
        self.exchange(occasion)
        values: list[Any] = [None] * self.size
        self._call(dist.all_gather_object, values, value, group=self._channels["cpu"])
        return values

    def taken_from(self, rank: int, occasion: str, value: T) -> T:
        """One process's value, which is pickled."""
        self.exchange(occasion)
        values = [value]
        self._call(dist.broadcast_object_list, values, rank, group=self._channels["cpu"])
        return values[0]

    def _call(self, collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        try:
            collective(*arguments, **keywords)
        except RuntimeError as error:
            raise ClusterError(
                f"learner {self.rank} has lost another one, which has ended or has not answered "
                f"in {self._timeout.total_seconds():g} s ({_gist(error)}); see that one's error, "
                "and resume from the last checkpoint"
            ) from error


def _of_this_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """A new part of the store. After a restart, torchrun's still has the dead workers' addresses.

    Machines count their restarts apart, so the leader names the part, in answer to each greeting.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"rlweave/greeting/{rank}", name)
        name = store.get(f"rlweave/answer/{name}").decode()
        store.set(f"rlweave/{name}/{rank}", "")
    for other in () if rank else range(1, size):
        while not store.check([f"rlweave/{name}/{other}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"learner {other} has not started")
            store.set(f"rlweave/answer/{store.get(f'rlweave/greeting/{other}').decode()}", name)
            time.sleep(0.01)
    return dist.PrefixStore(name, store)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _gist(error: Exception) -> str:
    """Without gloo's place in its source, and its advice."""
    line = str(error).partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". ")[0]
