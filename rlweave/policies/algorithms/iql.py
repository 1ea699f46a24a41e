"""Implicit Q-learning, for offline learning (Kostrikov et al., ICLR 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, Count, Fraction, NonNegative, Positive
from rlweave.policies.core import ActorCritic, ActorCriticOptions, Target
from rlweave.policies.nn import (
    Activation,
    ExtraLoss,
    TwinCritic,
    copied,
    expectile_loss,
    n_step_target,
    td_loss,
    with_extra,
)

# Actions that never vary would drive a deviation to 0, and the loss without bound.
_LEAST_LOG_STD = -5.0


@dataclass(frozen=True, kw_only=True)
class IQLOptions(ActorCriticOptions):
    """The keywords of `IQLPolicy`."""

    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    hidden_sizes: tuple[Count, ...] = (256, 256)
    """Widths of the hidden layers, in each network."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    expectile: Fraction = 0.7
    """Of Q over the dataset's actions, which is the state's value. Near 1 it is their best."""
    beta: NonNegative = 10.0
    """An action is cloned with the weight exp(beta · advantage). With 0 it only clones."""
    max_weight: Positive = 100.0
    """The cap on that weight."""
    tau: Fraction = 0.01
    """How far the target moves towards the Q-functions each time."""
    reward_scale: Positive = 1.0
    """Multiplies the values, and so the advantages, after any normalising."""

    # Each network has a loss of its own, so this is no option: a dataclass leaves out a ClassVar.
    value_weight: ClassVar[float]  # type: ignore[misc]


class IQLPolicy(ActorCritic[IQLOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `IQLOptions` as keywords.

    `critic` gives the state's value. The two `q_functions` take the features, then the action:
    its choices one-hot, and its reals in [-1, 1]. Call `fit_normalizer(obs)` first.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        q_functions: Sequence[nn.Module] | None = None,
        critic_encoder: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        super().__init__(observation_space, action_space, IQLOptions(), **options)
        pair: Any = (None, None) if q_functions is None else q_functions
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ConfigError("q_functions takes a pair of modules")
        keys, layout = self.options.critic_keys, self.layout
        given = encoder if critic_encoder is None and keys == self.acting_keys else critic_encoder
        with self.building():
            q_encoder, width = self.make_encoder(None if given is None else copied(given), keys)
            width += layout.choices * layout.widest + layout.reals
            self.q = TwinCritic(
                q_encoder, *(self.make_head("q_functions", x, width, 1) for x in pair)
            )
        self.build(encoder, actor, critic, extra_loss, critic_encoder=critic_encoder)
        self.target_q = Target(self.q, self.device)
        self.beta = self.dial("beta", self.options.beta)

    def _taken(self, action: Any) -> tuple[dict[str, Tensor], Tensor]:
        """An action as the actor's sample, and as the Q-functions' input."""
        layout, sample, parts = self.layout, {}, []
        if layout.choices:
            sample["choice"] = choice = layout.choice_of(action)
            values = torch.arange(layout.widest, device=choice.device)
            parts.append((choice[:, :, None] == values).flatten(1).float())
        if layout.reals:
            sample["real"] = layout.real_of(action)
            parts.append(sample["real"])
        return sample, torch.cat(parts, 1)

    def q_values(self, obs: Any, action: Any) -> Tensor:
        """[2, batch], with gradients. Actions and values are in the environment's units."""
        return self.value_scale(torch.stack(self.q(self.prepare(obs), self._taken(action)[1])))

    def _terms(self, batch: dict[str, Any]) -> tuple[dict[str, Tensor], Tensor]:
        """The losses, and each row's error. No action from outside the batch is ever valued."""
        obs, weight, own = self.prepare(batch["obs"]), batch.get("weight"), self.options
        sample, action = self._taken(batch["action"])
        distribution, value = self.assess(batch)
        with torch.no_grad():
            _, next_value = self.assess({"obs": batch["next_obs"]})
        assert value is not None and next_value is not None
        value, next_value = map(self.value_scale.normalized, (value, next_value))
        with torch.no_grad():
            reward, steps = self.value_scale.rewards(batch), batch.get("steps")
            target = n_step_target(
                reward, next_value, batch["terminated"], gamma=self.gamma, steps=steps
            )
            q = torch.minimum(*self.target_q(obs, action))
            favour = (self.beta.tensor * (q - value)).exp().clamp(max=own.max_weight)
        first, second = self.q(obs, action)
        gain = favour * distribution.log_prob(sample)
        gain = gain + self.entropy_weight.tensor * distribution.entropy()
        losses = {
            "q_loss": td_loss(first, target, weight=weight)
            + td_loss(second, target, weight=weight),
            "value_loss": expectile_loss(value, q, own.expectile, weight=weight),
            "actor_loss": -(gain if weight is None else gain * weight).mean(),
        }
        return losses, ((first - target).abs() + (second - target).abs()).detach() / 2

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """With gradients. It changes nothing, so it serves held-out data too."""
        return self._terms(batch)[0]

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target_q.rate.set(self.options.tau * self.is_due(1))
        return ()

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        self.value_scale.fit(batch)
        losses, priority = self._terms(batch)
        loss = losses["q_loss"] + losses["value_loss"] + losses["actor_loss"]
        grad_norm = self.optimizer.minimize(with_extra(loss, self.extra_loss, self, batch))
        if self.log_std is not None:
            with torch.no_grad():
                self.log_std.clamp_(min=_LEAST_LOG_STD)
        self.target_q.follow()
        output = {name: each.detach() for name, each in losses.items()}
        return {**output, "grad_norm": grad_norm, "priority": priority}
