"""What each run of a sweep takes, and the machine or cluster that gives it."""

import os
import re
from math import ceil
from typing import Any

import torch

from rlweave.cluster.connection import Cluster, ClusterError
from rlweave.framework import ConfigError
from rlweave.recipes import RecipeConfig

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def needs_of(config: RecipeConfig, cpus: float | None, gpus: float | None) -> dict[str, float]:
    if config.workers or config.remote_eval:  # runs could fill the cluster, and wait for ever
        raise ConfigError(
            "a sweep fills the CPUs with whole runs, which have no Ray workers of their own; "
            "give --workers 0 and --no-remote-eval, and --cpus N to use N of this machine's"
        )
    for flag, amount in (("--cpus-per-run", cpus), ("--gpus-per-run", gpus)):
        if amount and (amount < 0.01 or (amount > 1 and amount % 1)):
            raise ConfigError(f"{flag} must be from 0.01 to 1, or a whole number, not {amount:g}")
    return {
        "num_cpus": cpus or config.threads + config.env_workers,
        "num_gpus": float(config.device.startswith("cuda")) if gpus is None else gpus,
    }


def cluster_for(
    address: str | None, cpus: int | None, cpus_per_run: float, total_runs: int
) -> Cluster:
    cluster = Cluster(address)
    if (cluster.address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
        raise ConfigError(
            "a sweep cannot go through a ray:// client; run it on one of the cluster's "
            "machines, with --ray-address auto"
        )
    if not cluster.is_local:
        if cpus:
            raise ConfigError("--cpus sizes a local cluster; here, use --parallel-settings")
        return cluster
    return cluster.reserve(min(_fitting(cpus, cpus_per_run), total_runs), cpus_per_run)


def _fitting(cpus: int | None, cpus_per_run: float) -> int:
    if cpus and cpus < cpus_per_run:
        raise ConfigError(f"a run takes {cpus_per_run:g} CPUs; raise --cpus or set --cpus-per-run")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(int((cpus or cores or 1) / cpus_per_run), 1)


def local_slots(cpus: int | None, needs: dict[str, float]) -> list[dict[str, str]]:
    """For each run that fits on this machine at once, the variables that give it its share."""
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(ceil(needs["num_cpus"])))}
    fitting, asked = _fitting(cpus, needs["num_cpus"]), needs["num_gpus"]
    if not asked:
        return [threads] * fitting
    gpus, each = _visible_gpus(), ceil(asked)
    sets = [",".join(gpus[k : k + each]) for k in range(0, len(gpus) - each + 1, each)]
    if not sets:
        raise ConfigError(
            f"this machine has {len(gpus)} GPUs, and a run takes {asked:g}; lower --gpus-per-run, "
            "or give --device cpu"
        )
    return [threads | {_VISIBLE: visible} for visible in sets * max(int(1 / asked), 1)][:fitting]


def _visible_gpus() -> list[str]:
    if (visible := os.environ.get(_VISIBLE)) is None:
        return [str(k) for k in range(torch.cuda.device_count())]
    return [gpu.strip() for gpu in visible.split(",") if gpu.strip()]


def room_on(ray: Any, needs: dict[str, float]) -> int:
    """How many runs the cluster can hold. If none, Ray would keep them waiting for ever."""
    asked = {"CPU": needs["num_cpus"], "GPU": needs["num_gpus"]}
    room = sum(
        min(
            int(node["Resources"].get(kind, 0) / amount) for kind, amount in asked.items() if amount
        )
        for node in ray.nodes()
        if node["Alive"]
    )
    if not room:
        raise ClusterError(
            f"no machine of the Ray cluster has the {asked['CPU']:g} CPUs and {asked['GPU']:g} "
            "GPUs that a run takes; lower --cpus-per-run or --gpus-per-run, or add a machine"
        )
    return room


def placement(device: str, gpus_per_run: float, is_local: bool) -> tuple[str, dict[str, str]]:
    """The device as a run must name it, and the environment variables to sweep with.

    A run sees only the GPUs that are reserved for it, numbered from 0. So one particular GPU is
    chosen by showing the sweep no other.
    """
    match = re.fullmatch(r"cuda:(\d+)", device)
    if not match or not gpus_per_run:  # a run that reserves none sees them all
        return device, {}
    index, visible = int(match[1]), os.environ.get(_VISIBLE)
    if not is_local:
        raise ConfigError(
            f"a running cluster chooses each run's GPU; give --device cuda, not {device}"
        )
    if visible is None:
        return "cuda", {_VISIBLE: str(index)}
    if index >= len(gpus := _visible_gpus()):
        raise ConfigError(f"there is no {device} with {_VISIBLE}={visible}; give a lower number")
    return "cuda", {_VISIBLE: gpus[index]}
