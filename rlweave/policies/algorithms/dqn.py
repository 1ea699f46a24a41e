"""DQN (Mnih et al., Nature 2015), with double Q-learning (van Hasselt et al., AAAI 2016)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, Fraction, NonNegative, Positive, Tree
from rlweave.policies.core import Choice, Policy, PolicyOptions, Target
from rlweave.policies.nn import (
    Dueling,
    ExtraLoss,
    best_legal,
    epsilon_noise,
    n_step_target,
    require_one_discrete,
    td_loss,
    with_extra,
)


@dataclass(frozen=True, kw_only=True)
class DQNOptions(PolicyOptions):
    """The keywords of `DQNPolicy`."""

    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    max_grad_norm: Positive | None = 10.0
    """Scale the gradient down to this norm."""
    double: bool = True
    """Choose the next action with the online network, and value it with the target."""
    dueling: bool = False
    """Split the last layer into a state value and advantages."""
    huber: bool = False
    """Use Huber's loss, which leans towards the median, in place of the squared error."""
    target_period: Count = 100
    """Updates between two changes of the target network."""
    tau: Fraction = 1.0
    """How far the target moves each time; 1 copies."""


class DQNPolicy(Policy[DQNOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `DQNOptions` as keywords.

    `critic` gives one value for each action; with `dueling`, the state's value comes first.
    """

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
        super().__init__(observation_space, action_space, DQNOptions(), **options)
        require_one_discrete(self.actions, "DQN")
        self.noise_size, dueling = self.layout.logits, self.options.dueling
        with self.building():
            encoder, width = self.make_encoder(encoder)
            head = self.make_head("critic", critic, width, self.noise_size + dueling)
            self.critic = nn.Sequential(encoder, head, *[Dueling()] * dueling)
            self.extra_loss = extra_loss
        self.target = Target(self.critic, self.device)
        self.optimizer = self.make_optimizer(self.critic, extra_loss)

    def q_values(self, obs: Any) -> Tensor:
        """[batch, actions], with gradients, in the task's units."""
        return self.value_scale(self.critic(self.prepare(obs)))

    def draw_noise(self, rng: np.random.Generator, rows: int, epsilon: float = 0.05) -> Any:
        return epsilon_noise(rng, (rows, self.noise_size), epsilon)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        q = self.critic(self.prepare(obs))
        return self.layout.to_action(best_legal(q + noise, mask)), {}, None

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target.rate.set(self.options.tau * self.is_due(self.options.target_period))
        return ()

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        self.value_scale.fit(batch)
        with torch.no_grad():
            next_obs = self.prepare(batch["next_obs"])
            next_q, mask = self.target(next_obs), batch.get("next_action_mask")
            judge = self.critic(next_obs) if self.options.double else next_q
            next_value = next_q.gather(1, best_legal(judge, mask)).squeeze(1)
            target = n_step_target(
                self.value_scale.rewards(batch),
                next_value,
                batch["terminated"],
                gamma=self.gamma,
                steps=batch.get("steps"),
            )
        taken = self.layout.choice_of(batch["action"])
        q = self.critic(self.prepare(batch["obs"])).gather(1, taken).squeeze(1)
        loss = td_loss(q, target, weight=batch.get("weight"), huber=self.options.huber)
        loss = with_extra(loss, self.extra_loss, self, batch)
        grad_norm = self.optimizer.minimize(loss)
        self.target.follow()
        q = q.detach()
        return {
            "loss": loss.detach(),
            "q": self.value_scale(q.mean()),
            "grad_norm": grad_norm,
            "priority": (q - target).abs(),
        }
