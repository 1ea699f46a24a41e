"""Logs the numbers that an update returns, and refuses any that is not finite."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlweave.framework import NonFiniteError
from rlweave.framework.batch import as_dict
from rlweave.framework.tree import flatten

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


class _Update(NamedTuple):
    ctx: Any
    place: tuple[int, int | None]  # its number, and `env_step`
    names: tuple[str, ...]
    values: Tensor


def update_logger(prefix: str) -> Callable[[Any, dict[str, Any]], None]:
    """Where a read would make the host wait for a device, one serves the whole iteration."""

    def read(updates: list[_Update]) -> None:
        values = iter(torch.cat([update.values for update in updates]).tolist())
        for ctx, place, keys, _ in updates:
            for key, value in zip(keys, values, strict=False):
                _log(ctx, prefix + key, value, place)

    def log(ctx: Any, output: dict[str, Any]) -> None:
        place, waiting = (ctx.train_iter + 1, getattr(ctx, "env_step", None)), {}
        is_on_host = ctx.data_device is None
        for key, value in output.items():
            if isinstance(value, Tensor) and not value.ndim:
                if is_on_host and value.is_cpu:
                    _log(ctx, prefix + key, value.item(), place)
                else:
                    waiting[key] = value.detach()
            elif isinstance(value, _NUMBERS):
                _log(ctx, prefix + key, float(value), place)
        if waiting:
            device = next(iter(waiting.values())).device
            values = torch.stack([x.to(device) for x in waiting.values()])  # a copy
            ctx.metrics.later(read, _Update(ctx, place, tuple(waiting), values))

    return log


def _log(ctx: Any, field: str, value: float, place: tuple[int, int | None]) -> None:
    if not math.isfinite(value):
        step = "" if place[1] is None else f" (env_step {place[1]})"
        raise NonFiniteError(f"{field} is {value} in update {place[0]}{step}; {_cause(ctx)}")
    ctx.metrics.add(field, value)


def _cause(ctx: Any) -> str:
    """The batch, if what it learns from was not finite to begin with, or else the learner."""
    batch = as_dict(object.__getattribute__(ctx, "train_data"))
    leaves = flatten(batch).items() if isinstance(batch, dict) else ()
    odd = [".".join(path) for path, x in leaves if isinstance(x, Tensor) and not x.isfinite().all()]
    keys = [name.removeprefix("info.") for name in odd if name.startswith("info.")]
    usual = "lower the learning rate, clip gradients, or scale the observations and rewards"
    if not odd:
        return usual
    given = f"the batch's {', '.join(odd)} {'is' if len(odd) == 1 else 'are'} not finite"
    if not keys:
        return f"{given}; correct the middleware that wrote that"
    return (
        f"{given}. Where the environment gives no info[{keys[0]!r}] it is kept as NaN, so check "
        "that key's spelling, or use nan_to_num where you read it"
        + f". If nothing reads it, {usual}"
        * (len(keys) == len(odd))
    )
