"""Networks, distributions, losses and returns. They hold no state but weights."""

from rlweave.policies.nn.action_vae import ActionVAE, ChoiceTable, kl_from_standard_normal
from rlweave.policies.nn.actions import best_legal, require_bounded_boxes, require_one_discrete
from rlweave.policies.nn.cells import GRU, LSTM
from rlweave.policies.nn.distributional import (
    expectile_loss,
    n_step_atoms,
    projected,
    quantile_loss,
    without_highest,
)
from rlweave.policies.nn.distributions import ActionDistribution, squashed_normal
from rlweave.policies.nn.history import History
from rlweave.policies.nn.losses import (
    ExtraLoss,
    policy_gradient_loss,
    ppo_loss,
    shares,
    soft_actor_loss,
    standardized,
    td_loss,
    temperature_loss,
    value_loss,
    weighted_mean,
    with_extra,
)
from rlweave.policies.nn.moments import Moments, Normalizer
from rlweave.policies.nn.networks import Activation, Dueling, TwinCritic, copied, mlp, reinitialized
from rlweave.policies.nn.noise import epsilon_noise, gumbel_noise, normal_noise
from rlweave.policies.nn.noisy import NoisyLayer, NoisyNetwork
from rlweave.policies.nn.normalization import BatchRenorm, add_layer_norms, running_statistics
from rlweave.policies.nn.returns import discounted_returns, gae, n_step_target, require_same_shape

__all__ = [
    "GRU",
    "LSTM",
    "ActionDistribution",
    "ActionVAE",
    "Activation",
    "BatchRenorm",
    "ChoiceTable",
    "Dueling",
    "ExtraLoss",
    "History",
    "Moments",
    "NoisyLayer",
    "NoisyNetwork",
    "Normalizer",
    "TwinCritic",
    "add_layer_norms",
    "best_legal",
    "copied",
    "discounted_returns",
    "epsilon_noise",
    "expectile_loss",
    "gae",
    "gumbel_noise",
    "kl_from_standard_normal",
    "mlp",
    "n_step_atoms",
    "n_step_target",
    "normal_noise",
    "policy_gradient_loss",
    "ppo_loss",
    "projected",
    "quantile_loss",
    "reinitialized",
    "require_bounded_boxes",
    "require_one_discrete",
    "require_same_shape",
    "running_statistics",
    "shares",
    "soft_actor_loss",
    "squashed_normal",
    "standardized",
    "td_loss",
    "temperature_loss",
    "value_loss",
    "weighted_mean",
    "with_extra",
    "without_highest",
]
