"""The connection to Ray: a given cluster, the one that the user initialised, or a local one."""

import logging
import math
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch
from urllib.parse import urlsplit
from weakref import WeakSet

from rlweave.framework.errors import ClusterError, ConfigError, import_extra

_CONNECT_SECONDS = 5.0
_RELEASE_SECONDS = 10.0  # Ray takes a moment to count the CPUs of ended actors as free


class Cluster:
    """Where Ray actors run. Nothing starts, and Ray is not imported, until `connect`.

    If Ray is initialised already, that cluster is used and left running. Otherwise `address`
    (by default `$RAY_ADDRESS`) is joined, and without one a local cluster starts, with as many
    CPUs as this process has reserved. It keeps to loopback and reports nothing to anyone.
    """

    # Ray allows a process one connection. If we opened it, its last user here closes it.
    _users: ClassVar[list["Cluster"]] = []
    _opened: ClassVar[ExitStack] = ExitStack()
    _expected: ClassVar[WeakSet["Cluster"]] = WeakSet()  # a local cluster is made to fit them all

    def __init__(self, address: str | None = None) -> None:
        self.address = (address or "").strip() or None
        if self.address not in (None, "auto", "local"):
            _host_and_port(str(self.address))
        self._reserved: list[float] = []

    def reserve(self, count: int, cpus: float = 1.0) -> "Cluster":
        """Add `count` actors or trials of `cpus` each to what `connect` must find room for."""
        self._reserved += [cpus] * count
        self._expected.add(self)
        return self

    @property
    def is_local(self) -> bool:
        """Whether `connect` would start a cluster."""
        ray = sys.modules.get("ray")
        return self._target() == "local" and not (ray and ray.is_initialized())

    def _target(self) -> str:
        return self.address or os.environ.get("RAY_ADDRESS") or "local"

    def connect(self) -> Any:
        """The `ray` module, connected to a cluster with room for what was reserved."""
        ray = import_extra("ray", "ray", "Running on Ray")
        if self in self._users:
            return ray
        if not ray.is_initialized():
            self._opened.close()
            address = self._target()
            wanted = sum(sum(each._reserved) for each in {self, *self._expected} if each.is_local)
            cpus = math.ceil(round(wanted, 4))
            opening = _local(ray, cpus) if address == "local" else _joined(ray, address)
            with _keeping_sigterm():
                self._opened.enter_context(opening)
        self._users.append(self)
        try:
            _check_room(ray, self._reserved)
        except BaseException:
            self.close()
            raise
        return ray

    def close(self) -> None:
        """Stop a cluster that was started here, or leave one that was joined here."""
        self._expected.discard(self)
        if self in self._users:
            self._users.remove(self)
            if not self._users:
                self._opened.close()

    def __enter__(self) -> Any:
        return self.connect()

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray sets a handler that exits with code 15. Keep the one that was there, or exit with 143."""
    handler = signal.getsignal(signal.SIGTERM) or (lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _local(ray: Any, cpus: int) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="rlweave-ray-") as home:
        # Even with its usage statistics off, Ray asks three cloud metadata addresses where it
        # runs, unless it finds this file. So its daemons get a home folder of their own.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        switches = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_AUTH_TOKEN_PATH": os.environ.get("RAY_AUTH_TOKEN_PATH") or _usual_token(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # should it report all the same
            # Despite its name this holds on Linux too: use 127.0.0.1, and seek no outside route.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        real_home = Path.home()  # which the workers get back
        try:
            with (
                patch.dict(os.environ, switches),
                patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # read on import
            ):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": {"HOME": str(real_home)}},
                    _system_config={
                        "worker_niceness": 0,  # or on a busy machine they would hardly run
                        # Idle workers started ahead would have the wrong home, and go unused.
                        "enable_worker_prestart": False,
                        "prestart_worker_first_driver": False,
                    },
                )
            yield
        finally:
            ray.shutdown()


def _usual_token() -> str:
    """The access token's file in the real home, made as `ray.init` would make it."""
    path = Path.home() / ".ray" / "auth_token"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
        path.write_text(secrets.token_hex(32))
    return str(path)


@contextmanager
def _joined(ray: Any, address: str) -> Iterator[None]:
    try:
        if address != "auto":
            # Ray itself would retry for many minutes.
            socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # Ray has no one kind for this
        raise ClusterError(
            f"cannot reach a Ray cluster at {address} ({error}); start one with "
            "`ray start --head` and run this on one of its machines, or give no address to use "
            "this machine alone"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(
        f"{address!r} is not a Ray address; give the HOST:PORT that `ray start --head` printed, "
        "or auto"
    )


def _check_room(ray: Any, reserved: list[float]) -> None:
    """Ray would leave an actor that does not fit waiting for ever."""
    nodes = [node["Resources"].get("CPU", 0.0) for node in ray.nodes() if node["Alive"]]
    wanted = round(sum(reserved), 4)
    fix = "ask for fewer workers or fewer CPUs each, or add a node"
    left = list(nodes)
    for cpus in sorted(reserved, reverse=True):
        roomiest = left.index(max(left))
        left[roomiest] = round(left[roomiest] - cpus, 4)
    if min(left) < 0:
        sizes = " + ".join(f"{cpus:g}" for cpus in nodes)
        raise ClusterError(
            f"{len(reserved)} workers that need {wanted:g} CPUs in all do not fit on the Ray "
            f"cluster, whose nodes have {sizes}; {fix}"
        )
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (free := ray.available_resources().get("CPU", 0.0)) < wanted - 1e-4:
        if time.monotonic() > deadline:
            raise ClusterError(
                f"the workers need {wanted:g} CPUs, and other work leaves only {free:g} of the "
                f"Ray cluster's {sum(nodes):g} free; wait for it, or {fix}"
            )
        time.sleep(0.1)
