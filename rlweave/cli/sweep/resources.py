"""What each run of a sweep takes, and the cluster that gives it."""

import os
import re
from typing import Annotated, Any

from rlweave.cluster.connection import Cluster, ClusterError
from rlweave.framework import ConfigError
from rlweave.framework.options import NonNegative, Positive, Range, check
from rlweave.recipes import RecipeConfig

Many = Annotated[int, Range("between 1 and 1,000", 1, 1_000)]
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def needs_of(config: RecipeConfig, cpus: float | None, gpus: float | None) -> dict[str, float]:
    if config.workers or config.remote_eval:  # runs could fill the cluster, and wait for ever
        raise ConfigError(
            "a sweep fills the cluster with whole runs, which have no Ray workers of their own; "
            "give --workers 0 and --no-remote-eval, and --cpus N to size a local cluster"
        )
    cpus = check("--cpus-per-run", cpus, Positive | None)
    gpus = check("--gpus-per-run", gpus, NonNegative | None)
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
    cluster, cpus = Cluster(address), check("--cpus", cpus, Many | None)
    if (cluster.address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
        raise ConfigError(
            "a sweep cannot go through a ray:// client; run it on one of the cluster's "
            "machines, with --ray-address auto"
        )
    if not cluster.is_local:
        if cpus:
            raise ConfigError("--cpus sizes a local cluster; here, use --parallel-settings")
        return cluster
    if cpus and cpus < cpus_per_run:
        raise ConfigError(f"a run takes {cpus_per_run:g} CPUs; raise --cpus or set --cpus-per-run")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    fitting = int((cpus or cores or 1) / cpus_per_run)
    return cluster.reserve(min(max(fitting, 1), total_runs), cpus_per_run)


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
    """The device as a run must name it, and the environment variables to start Ray with.

    Ray shows a run only the GPUs that it has reserved, numbered from 0. So one particular GPU is
    chosen by showing Ray no other.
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
    gpus = [gpu.strip() for gpu in visible.split(",") if gpu.strip()]
    if index >= len(gpus):
        raise ConfigError(f"there is no {device} with {_VISIBLE}={visible}; give a lower number")
    return "cuda", {_VISIBLE: gpus[index]}
