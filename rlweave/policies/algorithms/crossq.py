"""CrossQ: SAC with batch renormalisation and no target networks (Bhatt et al., ICLR 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import Count, Fraction, Natural, map_leaves
from rlweave.policies.core import SoftOptions, SoftTwinQ
from rlweave.policies.nn import BatchRenorm, ExtraLoss, mlp, running_statistics, soft_actor_loss


@dataclass(frozen=True, kw_only=True)
class CrossQOptions(SoftOptions):
    """The keywords of `CrossQPolicy`."""

    adam_beta1: Fraction | None = 0.5
    """The default of the first of the betas, for adam, adamw and radam."""
    hidden_sizes: tuple[Count, ...] = (256, 256)
    """Widths of the actor's hidden layers."""
    critic_hidden_sizes: tuple[Count, ...] = (1024, 1024)
    """Widths of each critic's hidden layers."""
    actor_period: Count = 3
    """Updates between two changes of the actor and the temperature."""
    renorm_momentum: Fraction = 0.01
    """How far the running statistics move towards each batch's."""
    renorm_warm_up: Natural = 100_000
    """Batches for which a layer uses their own statistics, uncorrected."""

    # It has no targets, so this is no option: a dataclass leaves out a ClassVar.
    tau: ClassVar[float]  # type: ignore[misc]

    def optimizer_keywords(self) -> dict[str, Any]:
        is_adam = self.optimizer.lower() in ("adam", "adamw", "radam")
        own = {"betas": (self.adam_beta1, 0.999)} if is_adam and self.adam_beta1 is not None else {}
        return own | super().optimizer_keywords()


class CrossQPolicy(SoftTwinQ[CrossQOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `CrossQOptions` as keywords.

    `actor` gives the means, then the log-deviations. A `critic` of your own needs normalisation
    of its own, such as `BatchRenorm`. `extra_loss` is added to the actor's loss, and
    `extra_critic_loss` to the critics'.
    """

    takes_memory = False

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        encoder: nn.Module | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | Sequence[nn.Module] | None = None,
        critic_encoder: nn.Module | None = None,
        extra_loss: ExtraLoss | None = None,
        extra_critic_loss: ExtraLoss | None = None,
        **options: Any,
    ) -> None:
        if callable(options.get("optimizer")):
            options["adam_beta1"] = None  # a factory chooses its own
        super().__init__(observation_space, action_space, CrossQOptions(), **options)
        parts = encoder, actor, critic, extra_loss, extra_critic_loss
        self.build_soft(*parts, critic_encoder=critic_encoder, has_target=False)

    def make_head(self, name: str, given: nn.Module | None, inputs: int, outputs: int) -> Any:
        """The user's network, or else an MLP that renormalises the input of each linear layer."""
        if given is not None:
            return super().make_head(name, given, inputs, outputs)
        options, layers = self.options, nn.Sequential()
        hidden = options.critic_hidden_sizes if name == "critic" else options.hidden_sizes
        is_reduced = options.precision == "bfloat16"
        how: Any = {"momentum": options.renorm_momentum, "warm_up": options.renorm_warm_up}
        for layer in mlp(inputs, hidden, outputs, options.activation, reduced=is_reduced):
            if isinstance(layer, nn.Linear):
                layers.append(BatchRenorm(layer.in_features, **how))
            layers.append(layer)
        return layers

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        is_actors_turn = self.is_due(self.options.actor_period, throughout=True)
        return (
            self.normal(rows, self.noise_size),
            self.normal(rows, self.noise_size),
            is_actors_turn,
        )

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        next_noise, noise, is_actors_turn = inputs
        obs, next_obs = self.prepare(batch["obs"]), self.prepare(batch["next_obs"])
        temperature, rows = self.temperature(), len(noise)
        with torch.no_grad(), running_statistics(self.actor):
            next_action, next_log_prob = self.sample(next_obs, next_noise)
        # In one pass, so that both halves are normalised by the statistics of their mixture.
        actions = torch.cat([self.layout.real_of(batch["action"]), next_action])
        both = map_leaves(lambda now, then: torch.cat([now, then]), obs, next_obs)
        first, second = self.critic(both, actions)
        next_q = torch.minimum(first[rows:], second[rows:]).detach()
        next_value = next_q - temperature * next_log_prob
        output = self.fit_critics(batch, first[:rows], second[:rows], next_value)
        if is_actors_turn:
            action, log_prob = self.sample(obs, noise)
            with running_statistics(self.critic):
                q = torch.minimum(*self.critic(obs, action))
            output.update(self.update_actor(batch, soft_actor_loss(q, log_prob, temperature)))
            self.update_temperature(log_prob)
            output["entropy"] = -log_prob.detach().mean()
        return {**output, "temperature": temperature}
