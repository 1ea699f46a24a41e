"""The stock middleware, and the decorator that declares your own."""

import sys
from types import ModuleType
from typing import Any

from rlweave.framework.declare import combinator, middleware
from rlweave.middleware.checkpoint import checkpointer
from rlweave.middleware.collect import collector, inferencer, rolloutor
from rlweave.middleware.curricula import curriculum, score_curriculum
from rlweave.middleware.estimate import gae_estimator, monte_carlo_estimator
from rlweave.middleware.evaluate import evaluator
from rlweave.middleware.feed import data_fetcher, data_pusher
from rlweave.middleware.groups import for_each_group, for_group
from rlweave.middleware.initialize import initializer
from rlweave.middleware.learners.task import several_learners
from rlweave.middleware.log import logger
from rlweave.middleware.methods.curiosity import curiosity_rewarder
from rlweave.middleware.methods.design import (
    DesignContext,
    design_lister,
    design_optimizer,
    design_recorder,
    design_sampler,
    design_setter,
    load_design,
)
from rlweave.middleware.methods.failure import failure_detector, failure_info_keys
from rlweave.middleware.methods.hindsight import goal_relabeler
from rlweave.middleware.methods.latent import latent_bounds_fitter, latent_relabeler
from rlweave.middleware.methods.learned_reward import (
    pair_evaluator,
    return_correlator,
    reward_relabeler,
    reward_saver,
)
from rlweave.middleware.methods.shield import action_guard, danger_evaluator, override_counter
from rlweave.middleware.methods.teacher import teacher_labeler
from rlweave.middleware.minibatch import epochs
from rlweave.middleware.nest import subtask
from rlweave.middleware.offline import score_normalizer, validator
from rlweave.middleware.opponents import self_player
from rlweave.middleware.remote.collect import remote_collector
from rlweave.middleware.remote.evaluate import remote_evaluator
from rlweave.middleware.restart import buffer_clearer, first_state_pusher, policy_restarter
from rlweave.middleware.reward import reward_clipper, reward_normalizer
from rlweave.middleware.schedule import collect_schedule, epsilon_greedy, train_schedule
from rlweave.middleware.sinks import wandb_sink
from rlweave.middleware.train import trainer

__all__ = [
    "DesignContext",
    "action_guard",
    "buffer_clearer",
    "checkpointer",
    "collect_schedule",
    "collector",
    "combinator",
    "curiosity_rewarder",
    "curriculum",
    "danger_evaluator",
    "data_fetcher",
    "data_pusher",
    "design_lister",
    "design_optimizer",
    "design_recorder",
    "design_sampler",
    "design_setter",
    "epochs",
    "epsilon_greedy",
    "evaluator",
    "failure_detector",
    "failure_info_keys",
    "first_state_pusher",
    "for_each_group",
    "for_group",
    "gae_estimator",
    "goal_relabeler",
    "inferencer",
    "initializer",
    "latent_bounds_fitter",
    "latent_relabeler",
    "load_design",
    "logger",
    "middleware",
    "monte_carlo_estimator",
    "override_counter",
    "pair_evaluator",
    "policy_restarter",
    "remote_collector",
    "remote_evaluator",
    "return_correlator",
    "reward_clipper",
    "reward_normalizer",
    "reward_relabeler",
    "reward_saver",
    "rolloutor",
    "score_curriculum",
    "score_normalizer",
    "self_player",
    "several_learners",
    "subtask",
    "teacher_labeler",
    "train_schedule",
    "trainer",
    "validator",
    "wandb_sink",
]


class _Package(ModuleType):
    """`from rlweave import middleware` can only mean this package, so it is the decorator too."""

    def __call__(self, **declared: Any) -> Any:
        return middleware(**declared)


sys.modules[__name__].__class__ = _Package
