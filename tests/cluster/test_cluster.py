import os
import socket
import sys
from pathlib import Path

import pytest

from rlweave.cluster.connection import Cluster
from rlweave.framework import ConfigError, MissingExtraError
from rlweave.framework.errors import ClusterError
from tests.cluster.conftest import CPUS
from tests.cluster.toys import wait_until


def test_the_tests_see_no_network_but_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]


@pytest.mark.parametrize("address", ["head", "head:port", "http://127.0.0.1:8265", ":6379"])
def test_what_is_no_address_is_refused_before_anything_starts(address):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Cluster(address)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(MissingExtraError, match=r"\[ray\]"):
        Cluster().connect()


def test_a_closed_port_is_named(no_ray):
    with pytest.raises(ClusterError, match=r"cannot reach a Ray cluster at 127\.0\.0\.1:1 "):
        Cluster(" 127.0.0.1:1 ").connect()


def test_a_running_cluster_is_used_and_left_running(local_ray):
    with Cluster().reserve(8, 0.5) as ray:
        assert ray.cluster_resources()["CPU"] == CPUS
    assert local_ray.is_initialized()


def test_workers_that_do_not_fit_are_refused(local_ray):
    with pytest.raises(ClusterError, match=r"9 workers that need 4\.5 CPUs .* nodes have 4;"):
        Cluster().reserve(9, 0.5).connect()
    assert local_ray.is_initialized()


def test_a_local_cluster_keeps_to_itself(local_ray):
    # The process that would report usage, and ask the metadata addresses, is the dashboard.
    (dashboard,) = local_ray._private.worker._global_node.all_processes["dashboard"]
    entries = Path(f"/proc/{dashboard.process.pid}/environ").read_text().split("\0")
    (home,) = [entry.removeprefix("HOME=") for entry in entries if entry.startswith("HOME=")]
    assert home != os.environ["HOME"]  # so it does not lean on the file that the tests put there
    assert Path(home, "ray_bootstrap_config.yaml").read_text() == "{}"
    assert {"RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/"} < {
        *entries
    }
    assert [node["NodeManagerAddress"] for node in local_ray.nodes()] == ["127.0.0.1"]
    workers_home = local_ray.remote(lambda: os.environ["HOME"])
    assert local_ray.get(workers_home.remote()) == os.environ["HOME"]


def test_cpus_that_other_work_holds_are_not_waited_for(local_ray, monkeypatch):
    other_work = local_ray.util.placement_group([{"CPU": 3}])
    try:
        wait_until(lambda: other_work.wait(1) and local_ray.available_resources().get("CPU") == 1)
        monkeypatch.setattr("rlweave.cluster.connection._RELEASE_SECONDS", 0)
        with pytest.raises(ClusterError, match="need 2 CPUs, and other work leaves only 1 of"):
            Cluster().reserve(2).connect()
    finally:
        local_ray.util.remove_placement_group(other_work)
