"""Into replay buffers, and out of them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rlweave.framework import ConfigError, Middleware, OnlineRLContext, RlweaveWarning, middleware
from rlweave.framework.options import Count, check
from rlweave.framework.schedules import Schedule

_PATIENCE = 100  # iterations


def data_pusher(*buffers: Any) -> Middleware:
    """Push this iteration's trajectories or episodes into each buffer."""
    if not buffers:
        raise ConfigError("data_pusher needs a buffer to push into")

    @middleware(
        reads="trajectories|episodes",
        uses={f"buffer_{k}" if k else "buffer": buffer for k, buffer in enumerate(buffers)},
    )
    def data_pusher(ctx: OnlineRLContext) -> None:
        for data in (ctx.arrays("trajectories"), ctx.episodes):
            if data is not None:
                for buffer in buffers:
                    buffer.push(data)

    return data_pusher


def data_fetcher(
    buffer: Any, batch_size: int, *, min_size: int | None = None, beta: Schedule | None = None
) -> Middleware:
    """Sample `train_data`, and after the rest of its chain update the sample's priorities.

    Args:
        buffer: A replay buffer, a `WeightedMix` or a `NamedMix`.
        min_size: Give `None` until it holds this many transitions; by default, a batch.
        beta: A schedule for prioritised replay's importance exponent.
    """
    batch_size = check("batch_size", batch_size, Count)
    least = check("min_size", batch_size if min_size is None else min_size, Count)
    if least > getattr(buffer, "capacity", least):
        raise ConfigError(
            f"a buffer of {buffer.capacity} would never hold the {least} transitions that "
            "training waits for; raise its capacity, or lower the batch size or the warm-up"
        )
    is_ready = getattr(buffer, "is_ready", lambda size: len(buffer) >= size)
    buffers = getattr(buffer, "buffers", {"buffer": buffer})
    has_priorities = any(hasattr(part, "update_priorities") for part in buffers.values())
    if beta and not has_priorities:
        raise ConfigError("beta is for a PrioritizedReplayBuffer; leave it out for this buffer")

    warn_if_stuck = _stuck_warner(buffers, least)

    @middleware(
        writes=("train_data.*", "train_output") if has_priorities else "train_data.*",
        reads_after="train_output.priority" if has_priorities else (),
        uses=buffers,
        detail=f"batch_size={batch_size}",
    )
    def data_fetcher(ctx: Any) -> Iterator[None]:
        if not is_ready(least):
            warn_if_stuck(ctx.iteration)
            ctx.train_data = None
            yield
            return
        ctx.train_data = buffer.sample(batch_size, **({"beta": beta(ctx)} if beta else {}))
        slots = buffer.slots_of(ctx.train_data) if has_priorities else None
        if slots is not None:
            ctx.train_output = None  # an earlier pass's priorities are not this batch's
        yield
        if slots is not None and ctx.train_output is not None:
            if "priority" not in ctx.train_output:
                raise ConfigError("prioritised replay needs `priority` [batch] from the learner")
            buffer.update_priorities(slots, ctx.train_output["priority"])

    return data_fetcher


def _stuck_warner(buffers: dict[str, Any], least: int) -> Callable[[int], None]:
    """Warns once if the buffers stop growing before training can start. It affects no result."""
    size, since, has_warned = -1, 0, False

    def warn_if_stuck(iteration: int) -> None:
        nonlocal size, since, has_warned
        if (now := sum(map(len, buffers.values()))) != size:
            size, since = now, iteration
        elif iteration - since >= _PATIENCE and not has_warned:
            has_warned = True
            warnings.warn(
                f"nothing is being trained: data_fetcher waits for {least} transitions, and its "
                f"buffer stays at {size}; add data_pusher, or lower min_size",
                RlweaveWarning,
                stacklevel=2,
            )

    return warn_if_stuck
