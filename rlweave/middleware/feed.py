"""Into replay buffers, and out of them."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numpy as np

from rlweave.data.replay import NStep
from rlweave.data.sequences import Window
from rlweave.framework import (
    ConfigError,
    Middleware,
    OnlineRLContext,
    RlweaveWarning,
    WiringError,
    middleware,
)
from rlweave.framework.batch import as_arrays, as_dict
from rlweave.framework.edits import may_edit
from rlweave.framework.limits import require_room
from rlweave.framework.options import Count, Fraction, Range, check
from rlweave.framework.schedules import Schedule, values_now
from rlweave.framework.tree import flatten

_PATIENCE = 100  # iterations
_BurnIn = Annotated[int, Range("at least 0 and at most 10,000", 0, 10_000)]


def data_pusher(*buffers: Any) -> Middleware:
    """Push this iteration's trajectories or episodes into each buffer."""
    if not buffers:
        raise ConfigError("data_pusher needs a buffer to push into")
    if len({*map(id, buffers)}) < len(buffers):
        raise ConfigError("data_pusher would push each step twice; name each buffer once")

    @middleware(
        reads="trajectories|episodes",
        consumes=("trajectories", "episodes"),
        uses={f"buffer_{k}" if k else "buffer": buffer for k, buffer in enumerate(buffers)},
    )
    def data_pusher(ctx: OnlineRLContext) -> None:
        if (device := ctx.data_device) is not None:
            for buffer in (buffer for buffer in buffers if hasattr(buffer, "keep_on")):
                buffer.keep_on(device)
        for data in (ctx.plain("trajectories"), ctx.episodes):
            if data is not None:
                for buffer in buffers:
                    buffer.push(data)

    return data_pusher


def data_fetcher(
    buffer: Any,
    batch_size: int,
    *,
    min_size: int | None = None,
    beta: Schedule | float | None = None,
    sequence_length: int | None = None,
    burn_in: int = 0,
) -> Middleware:
    """Sample `train_data`, and after the rest of its chain update the sample's priorities.

    Args:
        buffer: A replay buffer, a `WeightedMix`, a `NamedMix`, or your own with `__len__` and
            `sample(batch_size)`, and for `data_pusher` also `push(data)`. An `is_ready(size)`
            replaces the test of its length. If it has `update_priorities(slots, priorities)`,
            its samples need a `slot`, and `sample` is given any `beta=`.
        min_size: Give `None` until it holds this many transitions; by default, a batch.
        beta: Prioritised replay's importance exponent: a number, or a function of the context.
        sequence_length: Give `batch_size` sequences, as a memory needs, with fields [batch, time].
            Each lies inside one episode, and `valid` flags its real steps. `learned`
            [batch, sequence_length] has the times to learn from, which repeat in a short one.
        burn_in: Steps before those, where the episode has them, that only warm the memory up.
    """
    batch_size = check("batch_size", batch_size, Count)
    require_room(8 * batch_size, "a batch", {"batch_size": batch_size})  # its slots alone
    least = check("min_size", batch_size if min_size is None else min_size, Count)
    if least > getattr(buffer, "capacity", least):
        raise ConfigError(
            f"a buffer of {buffer.capacity} would never hold the {least} transitions that "
            "training waits for; raise its capacity (buffer_size), or lower batch_size or the "
            "warm-up"
        )
    is_ready = getattr(buffer, "is_ready", lambda size: len(buffer) >= size)
    buffers = getattr(buffer, "buffers", {"buffer": buffer})
    has_priorities = any(hasattr(part, "update_priorities") for part in buffers.values())
    if beta is not None and not has_priorities:
        raise ConfigError("beta is for a PrioritizedReplayBuffer; leave it out for this buffer")
    options: dict[str, Any] = {}
    sample = buffer.sample
    if (window := _window(sequence_length, burn_in, buffers)) is not None:
        sample = functools.partial(sample, window=window)
    if beta is not None:
        options["beta"] = beta if callable(beta) else check("beta", beta, Fraction)
    slots_of = getattr(buffer, "slots_of", _slots_of)
    warn_if_stuck = _stuck_warner(buffers, least)

    @middleware(
        writes=("train_data.*", "train_output") if has_priorities else "train_data.*",
        reads_after="train_output.priority" if has_priorities else (),
        uses=buffers,
        detail=f"batch_size={batch_size}" + f", sequence_length={sequence_length}" * bool(window),
        may_edit=may_edit(buffer.sample, beta),
    )
    def data_fetcher(ctx: Any) -> Iterator[None]:
        if not is_ready(least):
            warn_if_stuck(ctx.iteration)
            ctx.train_data = None
            yield
            return
        ctx.train_data = batch = sample(batch_size, **(options and values_now(options, ctx)))
        slots = slots_of(batch) if has_priorities else None
        if slots is not None:
            ctx.train_output = None  # an earlier pass's priorities are not this batch's
        yield
        if slots is not None and ctx.train_output is not None:
            if ctx.train_data is not batch:
                _require_same_slots(batch, ctx.train_data)
            if "priority" not in ctx.train_output:
                raise ConfigError("prioritised replay needs `priority` [batch] from the learner")
            buffer.update_priorities(slots, ctx.train_output["priority"])

    return data_fetcher


def _window(length: int | None, burn_in: int, buffers: dict[str, Any]) -> Window | None:
    if length is None:
        if burn_in:
            raise ConfigError("burn_in is a part of a sequence; give sequence_length too")
        return None
    window = Window(check("sequence_length", length, NStep), check("burn_in", burn_in, _BurnIn))
    for name, part in buffers.items():
        if not hasattr(part, "keep_sequences"):
            raise ConfigError(
                f"the {type(part).__name__} {name!r} gives no sequences; use a ReplayBuffer or a "
                "dataset, or leave out sequence_length"
            )
        part.keep_sequences()
    return window


def _slots_of(batch: Any) -> Any:
    if "slot" not in (fields := as_dict(batch)):
        raise ConfigError("a buffer with update_priorities must put `slot` in each sample")
    return fields["slot"]


def _require_same_slots(sampled: Any, trained: Any) -> None:
    before, now = (flatten(as_arrays(batch)) for batch in (sampled, trained))
    if not all(np.array_equal(x, now.get(p, ())) for p, x in before.items() if p[-1] == "slot"):
        raise WiringError(
            "train_data no longer has this fetcher's `slot`, so the priorities may be another "
            "batch's; wrap each fetcher and its trainer in chain(…), and keep `slot` in a batch "
            "that you rebuild"
        )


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
