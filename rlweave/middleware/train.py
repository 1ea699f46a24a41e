"""Runs a learner's update."""

from collections.abc import Mapping
from typing import Any

from rlweave.framework import ConfigError, Middleware, middleware
from rlweave.framework.batch import as_dict
from rlweave.framework.edits import may_edit
from rlweave.framework.options import check_flag
from rlweave.framework.schedules import Schedule, values_now
from rlweave.middleware.update_log import update_logger

# A further learner must not hide these outputs of the main one from `data_fetcher` and `epochs`.
_PASSED_ON = ("priority", "stop_epochs")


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
    log = update_logger(f"{name or 'train'}/")
    fields = [f"train_data.{field}" for field in getattr(learner, "reads", ())]
    fields += ["train_output|train_data"] * bool(name)  # an earlier trainer's, if there is one

    @middleware(
        reads=("train_data", *fields, *["train_kwargs"] * (schedules is None)),
        writes=("train_output.*", *["train_iter"] * counts, "metrics"),
        uses={name or "learner": learner},
        detail=name or "",
        may_edit=may_edit(learner.learn, *(schedules or {}).values()),
    )
    def trainer(ctx: Any) -> None:
        if ctx.train_data is None:
            ctx.train_output = None
            return
        earlier = as_dict(ctx.train_output) if name else None
        keywords = ctx.train_kwargs if schedules is None else values_now(schedules, ctx)
        batch = ctx.train_data
        if ctx._padding is not None and getattr(learner, "takes_padding", False):
            batch = ctx._padding(batch)
        ctx.train_output = output = learner.learn(batch, **keywords)
        numbers = {} if output is None else as_dict(output)
        if not isinstance(numbers, dict):
            raise ConfigError('learn must return None, a Batch or a dict, such as {"loss": loss}')
        if earlier and (
            kept := {k: earlier[k] for k in _PASSED_ON if k in earlier and k not in numbers}
        ):
            ctx.train_output = numbers | kept
        log(ctx, numbers)
        if counts:
            ctx.train_iter += 1

    return trainer
