"""The one door to `accel`. Without that package, everything runs in plain eager PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rlweave.framework.errors import RlweaveWarning
from rlweave.framework.tree import Tree


def _accel() -> Any:
    try:
        return import_module("rlweave.policies.accel.api")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("rlweave.policies.accel"):
            raise
        return None


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled here, if that is so."""
    accel = _accel()
    return accel.obstacle(device) if accel else "rlweave.policies.accel is missing"


def may_compile(device: torch.device) -> bool:
    """False, with a notice, if `compile=True` can have no effect."""
    if reason := obstacle(device):
        warnings.warn(f"the update runs eagerly, not compiled: {reason}", RlweaveWarning, 2)
    return not reason


def compiled(function: Callable[..., Any], device: torch.device, *around: Any) -> Any:
    return _accel().CompiledUpdate(function, device, *around)


def traced_step(optimizer: Any, kind: type, trained: list[Tensor]) -> Any:
    return _accel().traced_step(optimizer, kind, trained)


def record(function: Callable[..., Any], inputs: Sequence[Tree]) -> tuple[Any, Any]:
    """The result of one call, and a quicker form of the function for arrays, or `None`."""
    accel = _accel()
    return accel.record(function, inputs) if accel else (function(*inputs), None)
