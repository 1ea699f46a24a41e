"""Applies a `ShieldedPolicy` to other actions than its own, and reports on it."""

from functools import partial

import numpy as np
import torch

from rlweave.data.danger import DangerBuffer
from rlweave.data.fields import flags
from rlweave.framework import ConfigError, Context, Middleware, OnlineRLContext, middleware
from rlweave.framework.batch import as_arrays
from rlweave.framework.devices import to_device_of
from rlweave.framework.state import Record
from rlweave.framework.tree import first_leaf, map_leaves
from rlweave.policies.algorithms.shield import ShieldedPolicy

_ROWS = 1024  # rated at a time


def action_guard(shield: ShieldedPolicy) -> Middleware:
    """Pass `ctx.action` through the shield, and set `overridden` in the inference output.

    It goes in a collector's `before_step`, for actions that the shield has not chosen: those of
    `random_steps`, or of another policy.
    """

    @middleware(
        reads=("obs", "action", "inference_output"),
        writes=("action.*", "inference_output.overridden"),
        uses={"shield": shield},
    )
    def action_guard(ctx: OnlineRLContext) -> None:
        if ctx.action is None:
            return
        with torch.no_grad():
            action, overridden = shield.guard(*map(shield.on_device, (ctx.obs, ctx.action)))
        place = partial(to_device_of, other=first_leaf(ctx.plain("obs")))
        ctx.action, output = map_leaves(place, action), ctx.plain("inference_output") or {}
        ctx.inference_output = {**output, "overridden": place(overridden)}

    return action_guard


def override_counter() -> Middleware:
    """Log `shield/override_rate`, the share of steps that were overridden, and their total."""
    counts = Record(overrides=0)

    @middleware(
        reads="trajectories|episodes",
        consumes=("trajectories.inference_output", "episodes.inference_output"),
        writes="metrics",
        uses={"override_counts": counts},
    )
    def override_counter(ctx: OnlineRLContext) -> None:
        for data in (ctx.arrays("trajectories"), *map(as_arrays, ctx.episodes or ())):
            if data is None:
                continue
            if "overridden" not in data.get("inference_output", ()):
                raise ConfigError(
                    "no shield has acted in these transitions; collect with a ShieldedPolicy, or "
                    "with before_step=action_guard(shield)"
                )
            overridden = flags("overridden", data["inference_output"]["overridden"])
            overridden = overridden[flags("valid", data["valid"])]
            ctx.metrics.add("shield/override_rate", overridden)
            counts.overrides += int(overridden.sum())
        ctx.metrics.set("shield/overrides", counts.overrides)

    return override_counter


def danger_evaluator(shield: ShieldedPolicy, buffer: DangerBuffer) -> Middleware:
    """Log `shield/held_out_auc`, once the buffer's held-out episodes include a failed one."""
    if buffer.holdout_period is None:
        raise ConfigError("this DangerBuffer holds no episodes out; give it a holdout_period")

    def ratings(kind: str) -> np.ndarray:
        steps = buffer.held_out[kind]
        parts = (shield.on_device(steps[k : k + _ROWS]) for k in range(0, len(steps), _ROWS))
        with torch.no_grad():
            return np.concatenate([as_arrays(shield.danger(x["obs"], x["action"])) for x in parts])

    @middleware(writes="metrics", uses={"shield": shield, "danger_buffer": buffer})
    def danger_evaluator(ctx: Context) -> None:
        if all(map(len, buffer.held_out.values())):
            ctx.metrics.add("shield/held_out_auc", roc_auc(ratings("dead"), ratings("safe")))

    return danger_evaluator


def roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive's score is above a negative's. A tie counts as a half."""
    ordered = np.sort(negatives)
    below, up_to = (ordered.searchsorted(positives, side) for side in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(negatives)))
