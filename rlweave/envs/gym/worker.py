"""The program that a worker process runs: it serves calls to its own `LocalEnvs`."""

import faulthandler
import mmap
import os
import pickle
import signal
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rlweave.envs.gym.local import LocalEnvs
from rlweave.framework.errors import EnvError, RlweaveError

# A shared file starts with the index of the busy environment. After that comes the traceback of
# a crash or a hang, which the process could not send by itself.
HEADER_BYTES = 8


def serve(channel: int, report: int, parent: int) -> None:
    # The parent decides when to stop: on a signal it still has an iteration to finish.
    # Not SIG_IGN, which a simulator that the environment starts would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.set_inheritable(channel, False)  # a simulator that held it would hide this process's exit
    faulthandler.enable(report, all_threads=False)
    faulthandler.register(signal.SIGUSR1, report, all_threads=False)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    busy: Any = memoryview(mmap.mmap(report, HEADER_BYTES)).cast("q")
    connection = Connection(channel)
    envs: Any = None
    factory: Any = None
    with suppress(EOFError, ConnectionError):  # the parent has closed its end
        while True:
            method, arguments = connection.recv()
            try:
                if method == "load":
                    factory, reply = pickle.loads(arguments[0]), None
                elif method == "build":
                    envs = LocalEnvs(factory, arguments[0], busy=busy, **arguments[1])
                    spaces = envs.observations.space, envs.actions.space
                    reply = *spaces, envs.has_statistics, envs.step_limit
                else:
                    reply = getattr(envs, method)(*arguments)
                message = pickle.dumps((reply, None))
            except BaseException as error:
                failure: RlweaveError = EnvError(f"environment {busy[0]} failed: {error!r}")
                failure = error if isinstance(error, RlweaveError) else failure
                failure.add_note("".join(traceback.format_exception(error.__cause__ or error)))
                message = pickle.dumps((None, failure))
            connection.send_bytes(message)
    if envs is not None:
        envs.close()


def _exit_with(parent: int) -> None:
    """Leave no orphan, even one whose environment hangs or has started a simulator."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)  # a worker leads its own process group
