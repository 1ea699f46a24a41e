"""Keeps Ray on loopback, for the benchmarks and the tests. Needs Linux, root and iproute2."""

import ctypes
import os
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000  # from sched.h


def leave_network() -> None:
    """Move this thread, and all that it starts from now on, to a network with only `lo`."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot make a network namespace: {os.strerror(code)}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def switches(home: Path) -> dict[str, str]:
    """The variables that turn off what Ray sends out. Set them before it is imported."""
    # Ray asks cloud metadata addresses where it runs, unless its home holds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A cluster that `ray.init` did not start reports that its reports are off.
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        # On Linux too, this makes Ray use 127.0.0.1 and seek no route to the outside.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
