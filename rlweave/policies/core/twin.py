"""An actor and twin Q-functions over bounded Box actions: the network behind TD3 and SAC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Fraction, NonNegative, Positive
from rlweave.framework.tree import Tree
from rlweave.policies.core.options import KeyedOptions
from rlweave.policies.core.policy import Policy
from rlweave.policies.core.target import Target
from rlweave.policies.nn.actions import require_bounded_boxes
from rlweave.policies.nn.losses import ExtraLoss, td_loss, with_extra
from rlweave.policies.nn.networks import TwinCritic, copied, reinitialized
from rlweave.policies.nn.returns import n_step_target


@dataclass(frozen=True, kw_only=True)
class TwinOptions(KeyedOptions):
    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    critic_learning_rate: NonNegative | None = None
    """The critics' step size, if it is not the actor's."""
    tau: Fraction = 0.01
    """How far the targets move towards their networks each time."""
    reward_scale: Positive = 1.0
    """Multiplies what the critics learn, after any normalising."""


Opts = TypeVar("Opts", bound=TwinOptions)


def _are_doubles(first: nn.Module, second: nn.Module) -> bool:
    ones, others = list(first.parameters()), list(second.parameters())
    return len(ones) == len(others) and all(map(torch.equal, ones, others))


class TwinQ(Policy[Opts]):
    """The actor and the critics have separate encoders. Inside, actions lie in [-1, 1]."""

    def build(
        self,
        encoder: nn.Module | None,
        actor: nn.Module | None,
        critic: nn.Module | Sequence[nn.Module] | None,
        extra_loss: ExtraLoss | None,
        extra_critic_loss: ExtraLoss | None,
        *,
        outputs_per_action: int,
        critic_encoder: nn.Module | None = None,
        critic_outputs: int = 1,
        has_target: bool = True,
    ) -> None:
        require_bounded_boxes(self.actions, type(self).__name__.removesuffix("Policy"))
        reals = self.noise_size = self.layout.reals
        with self.building():
            made, width = self.make_encoder(encoder, self.options.actor_keys)
            head = self.make_head("actor", actor, width, outputs_per_action * reals)
            self.actor = nn.Sequential(made, head)
            given: Any = list(critic) if isinstance(critic, list | tuple) else [critic]
            if len(given) not in (1, 2):
                raise ConfigError(f"critic takes one module or a pair, not {len(given)}")
            is_apart = critic_encoder is not None or self.options.critic_keys != self.acting_keys
            if is_apart:
                critics_encoder, width = self.make_encoder(critic_encoder, self.options.critic_keys)
            heads = [self.make_head("critic", x, width + reals, critic_outputs) for x in given]
            if not is_apart:
                critics_encoder = reinitialized(made) if encoder is None else copied(made)
            if len(heads) == 1 or heads[0] is heads[1]:
                heads[1:] = [reinitialized(heads[0]) if critic is None else copied(heads[0])]
            self.critic = TwinCritic(critics_encoder, *heads)
            self._starts_as_doubles = _are_doubles(*heads)
            self.extra_loss, self.extra_critic_loss = extra_loss, extra_critic_loss
        if has_target:
            self.target_critic = Target(self.critic, self.device)
        self.actor_optimizer = self.make_optimizer(self.actor, extra_loss)
        self.critic_optimizer = self.make_optimizer(
            self.critic, extra_critic_loss, rate="critic_learning_rate"
        )

    def q_values(self, obs: Any, action: Any) -> Tensor:
        """[2, batch], with gradients. Actions and values are in the environment's units."""
        both = self.critic(self.prepare(obs), self.layout.real_of(action))
        return self.value_scale(torch.stack(both))

    def update_critics(
        self, batch: dict[str, Any], obs: Tree, next_value: Tensor
    ) -> dict[str, Tensor]:
        """Move both critics towards the reward plus the discounted `next_value`."""
        first, second = self.critic(obs, self.layout.real_of(batch["action"]))
        return self.fit_critics(batch, first, second, next_value)

    def fit_critics(
        self, batch: dict[str, Any], first: Tensor, second: Tensor, next_value: Tensor
    ) -> dict[str, Tensor]:
        """The same, given the critics' values of the batch's actions."""
        self.value_scale.fit(batch)
        reward = self.value_scale.rewards(batch)
        target = n_step_target(
            reward, next_value, batch["terminated"], gamma=self.gamma, steps=batch.get("steps")
        )
        weights = self.critic_weights(batch)
        loss = td_loss(first, target, weight=weights[0]) + td_loss(
            second, target, weight=weights[1]
        )
        loss = with_extra(loss, self.extra_critic_loss, self, batch)
        grad_norm = self.critic_optimizer.minimize(loss)
        first, second = first.detach(), second.detach()
        return {
            "critic_loss": loss.detach(),
            "q": self.value_scale(first.mean()),
            "critic_grad_norm": grad_norm,
            "priority": ((first - target).abs() + (second - target).abs()) / 2,
        }

    def critic_weights(self, batch: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
        """Each row's weight in the loss of each critic."""
        weight = batch.get("weight")
        if not self._starts_as_doubles:
            return weight, weight
        # Equal critics would stay equal on equal data, so each learns from every other row.
        rows = torch.arange(len(batch["reward"]), device=self.device)
        first = 2 * ((rows + self.critic_optimizer.step % 2) % 2)
        return (first, 2 - first) if weight is None else (first * weight, (2 - first) * weight)

    def update_actor(self, batch: dict[str, Any], loss: Tensor) -> dict[str, Tensor]:
        loss = with_extra(loss, self.extra_loss, self, batch)
        return {"actor_grad_norm": self.actor_optimizer.minimize(loss), "actor_loss": loss.detach()}
