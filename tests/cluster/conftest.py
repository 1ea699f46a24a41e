"""A real local Ray, cut off from everything but loopback.

Import Ray inside tests, never at the top of a file: it reads some switches on import.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.loopback import leave_network, switches
from rlweave.cluster.connection import Cluster

CPUS = 4  # of the shared cluster; Ray's CPUs are only a count


@pytest.fixture(scope="session")
def own_network():
    # Once a process, and for good: Ray's threads outlive a cluster, and stay where they began.
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("Ray is tested in a network namespace; on Linux, run: unshare -r pytest")
    leave_network()


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")  # Ray reads its access token from here, once


@pytest.fixture(scope="package", autouse=True)
def loopback_only(own_network, home):
    # The paths of Ray's sockets would be too long under pytest's own temporary folder.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in switches(home).items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        # Workers import the tests' environments.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        patch.setenv("RAY_TMPDIR", scratch)
        yield


@pytest.fixture(scope="package")
def shared_cluster(loopback_only):
    cluster = Cluster().reserve(CPUS)
    yield cluster
    cluster.close()


@pytest.fixture
def local_ray(shared_cluster):
    """The `ray` module, connected to the cluster that the tests share."""
    return shared_cluster.connect()


@pytest.fixture
def no_ray(shared_cluster):
    """Ray is not initialised. The next test with `local_ray` pays for a new cluster."""
    shared_cluster.close()
