"""Runs a learner's update."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlweave.framework import ConfigError, Middleware, NonFiniteError, middleware
from rlweave.framework.batch import as_dict
from rlweave.framework.options import check_flag
from rlweave.framework.schedules import Schedule, values_now
from rlweave.framework.tree import flatten

# A further learner must not hide these outputs of the main one from `data_fetcher` and `epochs`.
_PASSED_ON = ("priority", "stop_epochs")


class _Update(NamedTuple):
    ctx: Any
    place: tuple[int, int | None]  # its number, and `env_step`
    names: tuple[str, ...]
    values: Tensor


def trainer(
    learner: Any,
    *,
    name: str | None = None,
    counts: bool = True,
    schedules: Mapping[str, Schedule | float] | None = None,
) -> Middleware:
    """Call `learner.learn(ctx.train_data, **ctx.train_kwargs)`, and log the numbers it returns.

    Args:
        learner: Anything with `learn`. Its `reads`, if it has them, name fields of the batch
            for the wiring check. If its `takes_padding` is true, a short minibatch of `epochs`
            is filled up for it with rows whose `weight` is 0.
        name: Prefixes its metrics, in place of "train".
        counts: Whether its updates advance `train_iter`.
        schedules: Keywords of its own for `learn`, each a number or a function of the context,
            in place of `train_kwargs`. `{}` keeps another learner's schedule from reaching it.
    """
    if not callable(getattr(learner, "learn", None)):
        raise ConfigError(
            f"trainer needs an object with learn(batch), not {type(learner).__name__}"
        )
    counts = check_flag("counts", counts)
    prefix = f"{name or 'train'}/"
    fields = [f"train_data.{field}" for field in getattr(learner, "reads", ())]
    fields += ["train_output|train_data"] * bool(name)  # an earlier trainer's, if there is one

    def takes_padding() -> bool:
        return getattr(learner, "takes_padding", False)

    def record(updates: list[_Update]) -> None:
        """Numbers that were left on their device: one read serves all the updates."""
        values = iter(torch.cat([update.values for update in updates]).tolist())
        for ctx, place, keys, _ in updates:
            for key, value in zip(keys, values, strict=False):
                _log(ctx, prefix + key, value, place)

    @middleware(
        reads=("train_data", *fields, *["train_kwargs"] * (schedules is None)),
        writes=("train_output.*", *["train_iter"] * counts, "metrics"),
        uses={name or "learner": learner},
        detail=name or "",
    )
    def trainer(ctx: Any) -> None:
        if ctx.train_data is None:
            ctx.train_output = None
            return
        earlier = as_dict(ctx.train_output) if name else None
        keywords = ctx.train_kwargs if schedules is None else values_now(schedules, ctx)
        batch = ctx.train_data
        if ctx._padding is not None and takes_padding():
            batch = ctx._padding(batch)
        ctx.train_output = output = learner.learn(batch, **keywords)
        numbers = {} if output is None else as_dict(output)
        if not isinstance(numbers, dict):
            raise ConfigError('learn must return None, a Batch or a dict, such as {"loss": loss}')
        if earlier and (
            kept := {k: earlier[k] for k in _PASSED_ON if k in earlier and k not in numbers}
        ):
            ctx.train_output = numbers | kept
        place, waits = (
            (ctx.train_iter + 1, getattr(ctx, "env_step", None)),
            ctx._simulator is not None,
        )
        waiting = {}
        for key, value in numbers.items():
            if isinstance(value, Tensor) and not value.ndim:
                if waits or not value.is_cpu:
                    waiting[key] = value.detach()
                else:
                    _log(ctx, prefix + key, value.item(), place)
            elif isinstance(value, float | int | np.floating | np.integer | np.bool_):
                _log(ctx, prefix + key, float(value), place)
        if waiting:
            device = next(iter(waiting.values())).device
            values = torch.stack([x.to(device) for x in waiting.values()])  # a copy
            ctx.metrics.later(record, _Update(ctx, place, tuple(waiting), values))
        if counts:
            ctx.train_iter += 1

    trainer.takes_padding = takes_padding  # type: ignore[attr-defined]
    return trainer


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
