"""For learning that starts afresh in stages: copying a policy, and what buffers keep."""

from typing import Any

from rlweave.data.rows import real_rows
from rlweave.framework import Middleware, OnlineRLContext, middleware
from rlweave.framework.tree import unflatten


def policy_restarter(policy: Any, source: Any = None) -> Middleware:
    """Reset the policy's optimisers and, given a `source`, take its networks and their targets."""

    @middleware(uses={"policy": policy, "source": source})
    def policy_restarter(ctx: Any) -> None:
        if source is not None:
            policy.copy_from(source)
        policy.reset_optimizers()

    return policy_restarter


def buffer_clearer(buffer: Any) -> Middleware:
    """Empty the buffer."""

    @middleware(uses={"buffer": buffer})
    def buffer_clearer(ctx: Any) -> None:
        buffer.clear()

    return buffer_clearer


def first_state_pusher(buffer: Any) -> Middleware:
    """Push the `obs` with which each of this iteration's episodes began, and nothing else."""

    @middleware(
        reads="trajectories|episodes",
        consumes=("trajectories.obs", "episodes.obs"),
        uses={"first_states": buffer},
    )
    def first_state_pusher(ctx: OnlineRLContext) -> None:
        for data in (ctx.arrays("trajectories"), ctx.episodes):
            if data is not None and (rows := real_rows(data)):
                is_first = rows["episode_step",] == 0
                buffer.push(unflatten((p, x[is_first]) for p, x in rows.items() if p[0] == "obs"))

    return first_state_pusher
