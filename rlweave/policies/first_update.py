"""Checks before a policy's first update, for mistakes that would be silent or cryptic in it."""

from typing import Any

from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import leaf_at
from rlweave.policies.optimizer import Optimizer


def require_ready_to_learn(policy: Any, batch: dict[str, Any]) -> None:
    name = type(policy).__name__
    if missing := [field for field in ("obs", *policy.reads) if field not in batch]:
        raise ConfigError(
            f"{name} learns from {', '.join(missing)}, which the batch lacks; advantages and "
            "returns come from gae_estimator or monte_carlo_estimator, followed by epochs"
        )
    for leaf in policy.observations.leaves:
        if (shape := leaf_at(batch["obs"], leaf.path).shape)[1:] != leaf.shape:
            raise ConfigError(
                f"{leaf.name} is {list(shape)} in the batch, and {name} takes rows of "
                f"{list(leaf.shape)}; feed it by epochs or data_fetcher"
            )
    if any(not normalizer.moments.count for _, normalizer in policy.prepare.normalizers()):
        raise ConfigError(
            f"{name} normalises observations but has collected none; call "
            "policy.fit_normalizer(obs) first or, around a policy, use a PolicyWrapper"
        )
    optimizers = [module for module in policy.modules() if isinstance(module, Optimizer)]
    trained = {weight for optimizer in optimizers for weight in optimizer.trained}
    for key, weight in policy.named_parameters() if optimizers else ():
        if weight.requires_grad and weight not in trained:
            raise ConfigError(
                f"no optimiser trains {key}, which was added after {name} was built; pass it as "
                "encoder=, actor=, critic= or extra_loss=, or freeze it"
            )
