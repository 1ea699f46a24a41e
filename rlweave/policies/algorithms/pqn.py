"""Parallelised Q-networks: Q(λ) with LayerNorm, and no replay or target (Gallici et al., 2024)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, NonNegative, Positive, Tree, as_dict, map_leaves
from rlweave.policies.core import Choice, Policy, PolicyOptions, ignores_padding
from rlweave.policies.nn import (
    ExtraLoss,
    add_layer_norms,
    best_legal,
    epsilon_noise,
    require_one_discrete,
    shares,
    value_loss,
    weighted_mean,
    with_extra,
)

_ROWS_AT_ONCE = 2048  # bounds the memory that valuing a long rollout of images takes


@dataclass(frozen=True, kw_only=True)
class PQNOptions(PolicyOptions):
    """The keywords of `PQNPolicy`."""

    learning_rate: NonNegative = 5e-4
    """The optimiser's step size, unless a schedule gives one."""
    max_grad_norm: Positive | None = 10.0
    """Scale the gradient down to this norm."""
    hidden_sizes: tuple[Count, ...] = (128, 128)
    """Widths of the hidden layers."""


class PQNPolicy(Policy[PQNOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `PQNOptions` as keywords.

    `critic` gives one value for each action. Networks of your own need their own LayerNorm.
    """

    reads = ("returns",)

    takes_memory = False

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        critic: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, PQNOptions(), **options)
        require_one_discrete(self.actions, "PQN")
        self.noise_size = self.layout.logits
        with self.building():
            made, width = self.make_encoder(encoder)
            head = self.make_head("critic", critic, width, self.noise_size)
            for network, given in ((made, encoder), (head, critic)):
                if given is None:
                    add_layer_norms(network)
            self.critic, self.extra_loss = nn.Sequential(made, head), extra_loss
        self.optimizer = self.make_optimizer(self.critic, extra_loss)

    def q_values(self, obs: Any) -> Tensor:
        """[batch, actions], with gradients, in the task's units."""
        return self.value_scale(self.critic(self.prepare(obs)))

    def draw_noise(self, rng: np.random.Generator, rows: int, epsilon: float = 0.05) -> Any:
        return epsilon_noise(rng, (rows, self.noise_size), epsilon)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        q = self.critic(self.prepare(obs))
        return self.layout.to_action(best_legal(q + noise, mask)), {}, None

    def values(self, transitions: Any) -> tuple[Tensor, Tensor]:
        """The best legal Q-values of `obs` and `next_obs`, shaped like `reward`.

        With these as the values, the `returns` of `gae_estimator` are those of Peng's Q(λ).
        """
        data = as_dict(transitions)
        reward = data["reward"]

        def as_rows(x: Tensor) -> Tensor:
            return x.flatten(0, reward.dim() - 1)

        def best(obs: Tree, mask: Tensor | None) -> Tensor:
            chunks = self.chunks(map_leaves(as_rows, obs), _ROWS_AT_ONCE)
            q = torch.cat([self.q_values(chunk) for chunk in chunks]).to(reward.device)
            return q.gather(1, best_legal(q, None if mask is None else as_rows(mask))).view_as(
                reward
            )

        with torch.no_grad():
            value = best(data["obs"], data.get("action_mask"))
            return value, best(data["next_obs"], data.get("next_action_mask"))

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        taken, share = self.layout.choice_of(batch["action"]), shares(batch.get("weight"))
        self.value_scale.fit(batch, may_shrink=False)
        q = self.critic(self.prepare(batch["obs"])).gather(1, taken).squeeze(1)
        loss = value_loss(q, self.value_scale.normalized(batch["returns"]), share) / 2
        loss = with_extra(loss, self.extra_loss, self, batch)
        grad_norm = self.optimizer.minimize(loss)
        return {
            "loss": loss.detach(),
            "q": self.value_scale(weighted_mean(q.detach(), share)),
            "grad_norm": grad_norm,
        }
