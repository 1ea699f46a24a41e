"""The stock middleware, and the decorator that declares your own."""

import sys
from types import ModuleType
from typing import Any

from rlweave.framework.declare import combinator, middleware
from rlweave.middleware.checkpoint import checkpointer
from rlweave.middleware.collect import collector, inferencer, rolloutor
from rlweave.middleware.estimate import gae_estimator, monte_carlo_estimator
from rlweave.middleware.evaluate import evaluator
from rlweave.middleware.feed import data_fetcher, data_pusher
from rlweave.middleware.log import logger
from rlweave.middleware.minibatch import epochs
from rlweave.middleware.reward import reward_clipper, reward_normalizer
from rlweave.middleware.schedule import collect_schedule, epsilon_greedy, train_schedule
from rlweave.middleware.sinks import wandb_sink
from rlweave.middleware.train import trainer

__all__ = [
    "checkpointer",
    "collect_schedule",
    "collector",
    "combinator",
    "data_fetcher",
    "data_pusher",
    "epochs",
    "epsilon_greedy",
    "evaluator",
    "gae_estimator",
    "inferencer",
    "logger",
    "middleware",
    "monte_carlo_estimator",
    "reward_clipper",
    "reward_normalizer",
    "rolloutor",
    "train_schedule",
    "trainer",
    "wandb_sink",
]


class _Package(ModuleType):
    """`from rlweave import middleware` can only mean this package, so it is the decorator too."""

    def __call__(self, **declared: Any) -> Any:
        return middleware(**declared)


sys.modules[__name__].__class__ = _Package
