"""Keeps stored experience and a learned action space in step (HyAR: Li et al., ICLR 2022)."""

from typing import Any

from rlweave.framework import Middleware, middleware
from rlweave.framework.batch import as_batch, as_dict
from rlweave.policies.algorithms.latent import LatentActionPolicy


def latent_relabeler(policy: LatentActionPolicy) -> Middleware:
    """Put latent actions in place of the batch's own, for `trainer(policy.inner)`.

    A stored latent that no longer stands for its action is encoded again, for this batch only.
    """

    @middleware(
        reads="train_data", writes=("train_data.action", "metrics"), uses={"policy": policy}
    )
    def latent_relabeler(ctx: Any) -> None:
        if ctx.train_data is None:
            return
        batch = as_dict(ctx.train_data)
        shares = policy.relabel(batch)
        ctx.train_data = as_batch({**batch, "action": shares.pop("latent")})
        for name, share in shares.items():
            ctx.metrics.add(f"latent/{name}", share.item())

    return latent_relabeler


def latent_bounds_fitter(policy: LatentActionPolicy) -> Middleware:
    """Fit the latent bounds to `train_data`, which should be a few thousand transitions."""

    @middleware(reads="train_data", writes="metrics", uses={"policy": policy})
    def latent_bounds_fitter(ctx: Any) -> None:
        if ctx.train_data is not None:
            policy.fit_bounds(ctx.train_data)
            ctx.metrics.add("latent/bounds_width", policy.high - policy.low)

    return latent_bounds_fitter
