"""What the simulators' packages leave to their trainers, as those trainers do it."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlweave.envs.layers import is_from


def meant_flags(base: Any, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, Tensor]:
    """The two end flags, as Gymnasium means them.

    ManiSkill terminates on success and pays at every step, so a true end would punish success. In
    Isaac Lab and mjlab, a finite horizon makes the time limit a true end.
    """
    if is_from(base, "mani_skill"):
        return torch.zeros_like(terminated), terminated | truncated
    if has_finite_horizon(base):
        return terminated | truncated, torch.zeros_like(truncated)
    return terminated, truncated


def has_finite_horizon(base: Any) -> bool:
    cfg = getattr(base, "cfg", None)
    is_table = isinstance(cfg, Mapping)
    return bool(cfg.get("is_finite_horizon") if is_table else getattr(cfg, "is_finite_horizon", 0))  # type: ignore[union-attr]


def assigned_groups(given: Any, base: Any) -> Mapping[str, Sequence[str]]:
    """Who sees what: its `obs_groups`, or those of the rsl_rl agent that Isaac Lab registers."""
    entry = getattr(getattr(base, "spec", None), "kwargs", {}).get("rsl_rl_cfg_entry_point")
    holders = [given, base]
    if entry is not None and not any(hasattr(each, "obs_groups") for each in holders):
        agent = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        holders.append(agent() if callable(agent) else agent)
    found = (getattr(each, "obs_groups", None) for each in holders)
    return next((groups for groups in found if isinstance(groups, Mapping)), {})


def seed_keys(given: Any, seed: int) -> None:
    """MuJoCo Playground's wrapper takes no seed, and resets from keys that it made when built."""
    if is_from(given, "mujoco_playground") and hasattr(given, "key_reset"):
        jax = sys.modules["jax"]
        given.key_reset = jax.random.split(jax.random.fold_in(given.key, seed), given.num_envs)


@contextmanager
def curriculum_paused(base: Any) -> Iterator[None]:
    """Isaac Lab's and mjlab's own curricula move at each reset, and by their count of steps."""
    if (manager := getattr(base, "curriculum_manager", None)) is None:
        yield
        return
    steps, manager.compute = base.common_step_counter, lambda *_, **__: None
    try:
        yield
    finally:
        del manager.compute
        base.common_step_counter = steps
