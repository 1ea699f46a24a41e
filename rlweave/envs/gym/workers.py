"""Steps environments in worker processes, each of which holds a share of them.

Workers are fresh interpreters. Unlike forks they inherit no threads or locks, and unlike
`multiprocessing`'s spawned processes they do not run the user's script again.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from rlweave.envs.gym.backend import SPACES_DIFFER, Leaves, Outcome, View
from rlweave.envs.gym.worker import HEADER_BYTES
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError, EnvError, RlweaveWarning

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from rlweave.envs.gym.worker import serve; serve(*map(int, sys.argv[1:4]))"
)
_LEAST_BUILD_SECONDS = 20.0  # building imports libraries, which a step's time-out is too short for
_CLOSE_SECONDS = 3.0
_MOST_FAILURES_IN_A_ROW = 3


def build_timeout(timeout: float | None) -> float | None:
    return timeout and max(timeout, _LEAST_BUILD_SECONDS)


class _Worker:
    def __init__(self, indices: range) -> None:
        self.indices, self.rows = indices, slice(indices.start, indices.stop)
        self.waiting = False  # for a reply
        self._report = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._report.write(indices.start.to_bytes(HEADER_BYTES, sys.byteorder))
        ours, theirs = socket.socketpair()
        with theirs:
            shared = theirs.fileno(), self._report.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, (*shared, os.getpid(), *sys.path))],
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent alone
            )
        self._connection = Connection(ours.detach())

    def send(self, method: str, *arguments: Any) -> None:
        self.waiting = True
        with suppress(ConnectionError):  # `receive` reports a dead worker
            self._connection.send_bytes(pickle.dumps((method, arguments)))

    def receive(self, timeout: float | None) -> Any:
        try:
            if not self._connection.poll(timeout):
                self.process.send_signal(signal.SIGUSR1)  # asks for its traceback
                time.sleep(0.3)
                raise self._failure(f"gave no answer in {timeout:g} s (if it is only slow, raise "
                                    "the time-out)")  # fmt: skip
            reply, error = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            code = self.process.wait()
            cause = f" ({signal.strsignal(-code)})" if code < 0 else ""
            raise self._failure(f"exited with code {code}{cause}") from None
        self.waiting = False
        if error is not None:
            raise error
        return reply

    def _failure(self, what: str) -> EnvError:
        report = os.pread(self._report.fileno(), 1 << 16, 0)
        index = int.from_bytes(report[:HEADER_BYTES], sys.byteorder)
        error = EnvError(f"environment {index} {what}")
        if report[HEADER_BYTES:]:
            error.add_note(report[HEADER_BYTES:].decode(errors="replace"))
        return error

    def hang_up(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2 if self.waiting else _CLOSE_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # and any simulator that it started
        self.process.wait()
        self._report.close()


class WorkerEnvs:
    def __init__(
        self,
        factory: Callable[[], Any],
        num_envs: int,
        workers: int,
        *,
        timeout: float | None,
        restart: bool,
        **local_options: Any,
    ) -> None:
        try:
            self._factory = cloudpickle.dumps(factory)
        except (pickle.PicklingError, TypeError) as error:
            raise ConfigError(
                f"the environment's factory cannot be sent to a worker ({error}); create such "
                "objects inside the factory, or use workers=0"
            ) from error
        self.num_envs, self._local_options = num_envs, local_options
        self._timeout, self._restart = timeout, restart
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _close_all, self._workers)
        try:
            for start, stop in pairwise(num_envs * k // workers for k in range(workers + 1)):
                self._workers.append(_Worker(range(start, stop)))
            self.sources: list[int] = []
            *spaces, self.has_statistics, self.step_limit = self._build(self._workers)
        except BaseException:
            self.close()
            raise
        self.observations = Codec(spaces[0])
        self.actions = Codec(spaces[1], is_action=True)
        self._seed, self._restarts, self._failures_in_a_row = 0, 0, [0] * workers
        self._lasting: dict[str, Sequence[Any]] = {}  # calls to repeat for a replaced worker
        self._parameters: dict[str, Any] = {}

    def _build(self, workers: list[_Worker]) -> Any:
        self._ask(workers, None, "load", lambda w: (self._factory,))
        timeout = build_timeout(self._timeout)
        spaces = self._ask(workers, timeout, "build", lambda w: (w.indices, self._local_options))
        if any(each[:2] != spaces[0][:2] for each in spaces):
            raise ConfigError(SPACES_DIFFER)
        return spaces[0]

    def _ask(
        self,
        workers: list[_Worker],
        timeout: float | None,
        method: str,
        arguments: Callable[[_Worker], tuple[Any, ...]],
    ) -> list[Any]:
        self._require_idle(workers)
        for worker in workers:
            worker.send(method, *arguments(worker))
        return [worker.receive(timeout) for worker in workers]

    @staticmethod
    def _require_idle(workers: list[_Worker]) -> None:
        if any(worker.waiting for worker in workers):  # its next reply would be a stale one
            raise EnvError("an earlier call to the workers was cut short; build a new manager")

    def reset(self, seed: int, episode: int) -> View:
        self._seed = seed
        return _join(self._ask(self._workers, self._timeout, "reset", lambda w: (seed, episode)))

    def step(self, action: Leaves, info_keys: Sequence[str]) -> Outcome:
        self._require_idle(self._workers)
        for worker in self._workers:
            worker.send("step", [leaf[worker.rows] for leaf in action], info_keys)
        parts = [self._outcome(k, info_keys) for k in range(len(self._workers))]
        reached = current = _join([part.reached for part in parts])
        if any(part.current is not part.reached for part in parts):
            current = _join([part.current for part in parts])
        valid = None
        if any(part.valid is not None for part in parts):
            valid = np.concatenate([np.full(len(p.reward), p.valid is None) for p in parts])
        terminated = np.concatenate([part.terminated for part in parts])
        truncated = np.concatenate([part.truncated for part in parts])
        score: Any = None
        lost_life: Any = None
        if any(part.score is not None for part in parts):
            score = np.concatenate([p.reward if p.score is None else p.score for p in parts])
            lost: Any = [
                np.zeros_like(p.terminated) if p.score is None else p.lost_life for p in parts
            ]
            lost_life = np.concatenate(lost)
        return Outcome(
            reached,
            current,
            np.concatenate([part.reward for part in parts]),
            terminated,
            truncated,
            terminated | truncated if any(part.ended is not None for part in parts) else None,
            valid,
            {key: [value for part in parts for value in part.info[key]] for key in info_keys},
            score,
            lost_life,
        )

    def _outcome(self, k: int, info_keys: Sequence[str]) -> Outcome:
        try:
            outcome = self._workers[k].receive(self._timeout)
        except EnvError as error:
            self._failures_in_a_row[k] += 1
            if not self._restart or self._failures_in_a_row[k] > _MOST_FAILURES_IN_A_ROW:
                raise
            text = "\n".join([f"{error}; restarting its worker", *getattr(error, "__notes__", [])])
            warnings.warn(text, RlweaveWarning, stacklevel=2)
        else:
            self._failures_in_a_row[k] = 0
            return outcome
        self._workers[k].close()
        worker = self._workers[k] = _Worker(self._workers[k].indices)
        self._build([worker])
        for name, arguments in self._lasting.items():
            self._call([worker], name, arguments, True)
        self._tell([worker], "set_parameters", self._parameters)
        self._restarts += 1
        episode = self._restarts << 32  # far from any episode that has been played
        (view,) = self._ask([worker], self._timeout, "reset", lambda w: (self._seed, episode))
        # The step that failed is no transition. It only marks its episodes as truncated.
        no = np.zeros(len(worker.indices), bool)
        info = {key: [None] * len(no) for key in info_keys}
        return Outcome(view, view, np.zeros(len(no)), no, ~no, ~no, no, info)

    def call(self, name: str, arguments: Sequence[Any], is_lasting: bool) -> list[Any]:
        results = self._call(self._workers, name, arguments, is_lasting)
        if is_lasting:
            self._lasting.pop(name, None)  # so that they are repeated in this order
            self._lasting[name] = deepcopy(arguments)
        return results

    def _call(
        self, workers: list[_Worker], name: str, arguments: Sequence[Any], is_lasting: bool
    ) -> list[Any]:
        try:
            pickle.dumps(arguments)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"the arguments of {name} cannot be sent to a worker ({error}); give plain data"
            ) from error
        return self._tell(workers, "call", name, arguments, is_lasting)

    def set_parameters(self, values: dict[str, Any]) -> None:
        self._tell(self._workers, "set_parameters", values)
        self._parameters = values

    def _tell(self, workers: list[_Worker], method: str, *arguments: Any) -> list[Any]:
        self._require_idle(workers)
        for worker in workers:
            worker.send(method, *arguments)
        results: list[Any] = []
        errors = []
        for worker in workers:  # every reply is taken, so that a refused call does no harm
            try:
                results += worker.receive(self._timeout) or ()
            except EnvError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    def save(self) -> list[Any]:
        parts = self._ask(self._workers, self._timeout, "save", lambda w: ())
        return [state for part in parts for state in part]

    def save_statistics(self) -> list[Any]:
        parts = self._ask(self._workers, self._timeout, "save_statistics", lambda w: ())
        return [state for part in parts for state in part]

    def load_statistics(self, saved: list[Any]) -> None:
        self._ask(self._workers, self._timeout, "load_statistics", lambda w: (saved[w.rows],))

    def restore(self, saved: list[Any], obs: Leaves) -> str | None:
        self._seed = saved[0]["seed"]
        self._restarts = max(state["episode"] for state in saved) >> 32
        reasons = self._ask(
            self._workers, None, "restore", lambda w: (saved[w.rows], [x[w.rows] for x in obs])
        )
        return next(filter(None, reasons), None)


def _join(views: list[View]) -> View:
    obs = [np.concatenate(leaves) for leaves in zip(*(view.obs for view in views), strict=True)]
    masks = [view.mask for view in views if view.mask is not None]
    return View(obs, np.concatenate(masks) if masks else None)


def _close_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.hang_up()  # so that they all shut down at the same time
    while workers:
        workers.pop().close()
