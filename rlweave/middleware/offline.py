"""Judges a learner of a dataset: on held-out data, and against the dataset's reference scores."""

from typing import Any

import numpy as np
import torch

from rlweave.data.sequences import Window
from rlweave.framework import ConfigError, Middleware, middleware
from rlweave.framework.options import Count, check
from rlweave.policies.core.memory import as_rows, with_histories

_ROWS_AT_ONCE = 512


def validator(
    learner: Any,
    buffer: Any,
    *,
    rows: int = 4096,
    sequence_length: int | None = None,
    burn_in: int = 0,
) -> Middleware:
    """Log `learner.losses(batch)`, as `held_out/…`, on transitions that it does not learn from.

    They are the same each time: up to `rows` of `buffer`, evenly spaced. It changes nothing.
    For a memory, give `sequence_length` and `burn_in` as for `data_fetcher`.
    """
    if not callable(getattr(learner, "losses", None)):
        raise ConfigError(
            f"a held-out loss needs a method losses(batch), which {type(learner).__name__} lacks; "
            "add one that returns a dict of scalars, or hold nothing out"
        )
    rows, length = check("rows", rows, Count), sequence_length or 1
    at_once = max(_ROWS_AT_ONCE // length, 1)

    def read(slots: np.ndarray) -> Any:
        if sequence_length is None:
            return learner.on_device(buffer[slots])
        found = buffer.sequences(slots, Window(length, burn_in), np.random.default_rng(0))
        return with_histories(as_rows(learner, learner.on_device(found)))

    @middleware(writes="metrics", uses={"learner": learner}, detail=f"rows={rows}")
    def validator(ctx: Any) -> None:
        slots = np.linspace(0, len(buffer) - 1, min(-(-rows // length), len(buffer)))
        slots = slots.round().astype(np.int64)
        means: dict[str, Any] = {}
        with torch.no_grad():
            for start in range(0, len(slots), at_once):
                part = slots[start : start + at_once]
                for name, loss in learner.losses(read(part)).items():
                    means[name] = means.get(name, 0.0) + loss * (len(part) / len(slots))
        for name, mean in means.items():
            ctx.metrics.add(f"held_out/{name}", float(mean))

    return validator


def score_normalizer(low: float, high: float) -> Middleware:
    """After an evaluator, log `eval/normalized_score`: 0 for the return `low`, 100 for `high`."""
    low, high = check("low", low, float), check("high", high, float)
    if low == high:
        raise ConfigError(f"both reference scores are {low}; they must differ")

    @middleware(reads="eval_value", writes="metrics", detail=f"{low:g} to {high:g}")
    def score_normalizer(ctx: Any) -> None:
        if ctx.eval_value is not None:
            ctx.metrics.add("eval/normalized_score", 100 * (ctx.eval_value - low) / (high - low))

    return score_normalizer
