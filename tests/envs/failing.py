"""Environments that fail on request. Workers import this module, so it stays free of torch."""

import faulthandler
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from tests.envs.samples import Counter


def misbehave(how):
    if how == "raise":
        raise ValueError("the simulator broke")
    if how == "sys.exit":
        sys.exit(4)
    if how == "exit":
        os._exit(3)
    if how == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler._sigsegv()
    time.sleep(60)


class Failing(Counter):
    """Action 1 makes it misbehave. Each process that it uses leaves its id in `folder`."""

    def __init__(self, folder, how="raise", simulator=False, fails_at_build=0, length=3):
        super().__init__(length)
        self.folder, self.how, self.simulator = Path(folder), how, None
        (self.folder / f"{os.getpid()}.pid").touch()
        if simulator:
            self.simulator = subprocess.Popen(["sleep", "60"], close_fds=False)
            (self.folder / f"{self.simulator.pid}.pid").touch()
        with (self.folder / f"{os.getpid()}.built").open("a") as built:
            built.write("x")
            if built.tell() == fails_at_build:
                misbehave(how)

    def step(self, action):
        if action == 1:
            (self.folder / "misbehaving").touch()
            misbehave(self.how)
        return super().step(action)

    def close(self):
        if self.simulator:
            self.simulator.terminate()
            self.simulator.wait()
        with (self.folder / "closed").open("a") as closed:
            closed.write("x")
