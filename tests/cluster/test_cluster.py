import os
import socket
import sys

import pytest

from rlweave.framework import ConfigError, MissingExtraError
from rlweave.framework.cluster import Cluster, ClusterError
from tests.cluster.conftest import CPUS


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


def test_the_workers_of_a_local_cluster_have_the_users_home(local_ray):
    home = local_ray.remote(lambda: os.environ["HOME"])
    assert local_ray.get(home.remote()) == os.environ["HOME"]
