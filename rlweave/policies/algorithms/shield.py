"""A shield: a learned danger critic, and a rescue policy that takes over where it says so.

The method has no paper; it comes from a public fork of rlkit.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from rlweave.framework import ConfigError, Fraction, NonNegative, Tree, map_leaves
from rlweave.policies.core import Choice, NetworkOptions, Policy, PolicyWrapper
from rlweave.policies.nn import require_bounded_boxes


@dataclass(frozen=True, kw_only=True)
class ShieldOptions(NetworkOptions):
    """The keywords of `ShieldedPolicy`."""

    meaningful = ("activation", "threshold")

    actor_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that it sees; by default a simulator's actor's, or all (*)."""
    learning_rate: NonNegative = 1e-3
    """The step size of the danger critic and of the rescue policy."""
    threshold: Fraction = 0.7
    """The danger from which the rescue policy may take over."""
    look_ahead: bool = False
    """Rate an action by the observation that a learned model says it leads to."""


class _DangerCritic(nn.Module):
    """D(s, a), [batch, 1], between 0 and 1. Actions are in [-1, 1]."""

    def __init__(self, encoder: nn.Module, head: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        # Until it has learned it rates all actions alike, so it overrides none.
        for weight in head[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, prepared: Tree, action: Tensor) -> Tensor:
        return self.logit(prepared, action).sigmoid()

    def logit(self, prepared: Tree, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(prepared), action], 1))

    def loss(self, obs: Tree, action: Tensor, label: Tensor, next_obs: Tree) -> Tensor:
        return (self(obs, action).squeeze(1) - label).square().mean()

    def rescue_loss(self, obs: Tree, rescue: Tensor, label: Tensor) -> Tensor:
        is_dead = (label > 0).float()
        return (self(obs, rescue).squeeze(1) * is_dead).sum() / is_dead.sum().clamp(min=1.0)


class _LookAheadCritic(_DangerCritic):
    """D(s, a) = V(s + Δ(s, a)), with V fitted to the labels and Δ to the observed changes.

    One action hardly moves a label that is many steps away, so a direct fit misses its effect.
    Its effect on the next observation shows in every transition.
    """

    scale: Tensor  # the running mean size of each element's change

    def __init__(
        self, flatten: nn.Module, head: nn.Sequential, model: nn.Module, width: int
    ) -> None:
        super().__init__(flatten, head)
        self.model = model
        self.register_buffer("scale", torch.zeros(width))

    def logit(self, prepared: Tree, action: Tensor) -> Tensor:
        state = self.encoder(prepared)
        return self.head(state + self.scale * self.model(torch.cat([state, action], 1)))

    def loss(self, obs: Tree, action: Tensor, label: Tensor, next_obs: Tree) -> Tensor:
        state, after = self.encoder(obs), self.encoder(next_obs)
        change = after - state
        self.scale.lerp_(change.abs().mean(0), 0.05)
        # An absolute error, so that the jumps at collisions do not swamp ordinary steps.
        error = self.model(torch.cat([state, action], 1)) - change / self.scale.clamp(min=1e-8)
        label_loss = binary_cross_entropy_with_logits(self.head(after).squeeze(1), label)
        return label_loss + error.abs().mean()

    def rescue_loss(self, obs: Tree, rescue: Tensor, label: Tensor) -> Tensor:
        # In all states, and on the logit, which keeps its slope where the danger saturates.
        return self.logit(obs, rescue).mean() + 0.002 * rescue.square().mean()


class ShieldedPolicy(PolicyWrapper[ShieldOptions]):
    """Acts as `inner` does, unless the danger of its action reaches `threshold` and the rescue
    policy's is lower. The inference output's `overridden` says where the rescue policy acted.

    `learn` trains the shield alone, on a `DangerBuffer`'s samples. Takes `seed`, `device`,
    `compile` and the fields of `ShieldOptions` as keywords.
    """

    reads = ("action", "danger")

    def __init__(self, inner: Policy[Any], **options: Any) -> None:
        super().__init__(inner, ShieldOptions(), **options)
        require_bounded_boxes(self.actions, "a shield")
        with self.building():
            self.critic = self._make_critic()
            encoder, width = self.make_encoder(None)
            head = self.make_head("rescue", None, width, self.layout.reals)
            self.rescue = nn.Sequential(encoder, head)
        self.critic_optimizer = self.make_optimizer(self.critic)
        self.rescue_optimizer = self.make_optimizer(self.rescue)

    def _make_critic(self) -> _DangerCritic:
        encoder, width = self.make_encoder(None)
        inputs = width + self.layout.reals
        if not self.options.look_ahead:
            return _DangerCritic(encoder, self.make_head("critic", None, inputs, 1))
        if any(leaf.is_image for leaf in self.observations.leaves):
            raise ConfigError(
                "look_ahead predicts the next observation, which cannot hold images; give it "
                "features, or turn look_ahead off"
            )
        head = self.make_head("critic", None, width, 1)
        return _LookAheadCritic(encoder, head, self.make_head("model", None, inputs, width), width)

    def check_batch(self, batch: dict[str, Any]) -> None:
        super().check_batch(batch)
        if self.options.look_ahead and "next_obs" not in batch:
            raise ConfigError("look_ahead needs next_obs; give the DangerBuffer keep_next_obs=True")

    def danger(self, obs: Any, action: Any) -> Tensor:
        """[batch], with gradients, for actions in the environment's units."""
        real = self.layout.real_of(self.on_device(action))
        return self.critic(self.prepare(self.on_device(obs)), real).squeeze(1)

    def guard(self, obs: Tree, action: Tree) -> tuple[Tree, Tensor]:
        """The actions to run in place of any proposed ones, and which of them were overridden."""
        prepared = self.prepare(obs)
        danger = self.critic(prepared, self.layout.real_of(action))
        rescue = self.rescue(prepared).tanh()
        overridden = (danger >= self.options.threshold) & (self.critic(prepared, rescue) < danger)

        def pick(rescuing: Tensor, proposed: Tensor) -> Tensor:
            return torch.where(
                overridden.reshape(-1, *[1] * (proposed.dim() - 1)), rescuing, proposed
            )

        return map_leaves(pick, self.layout.to_action(real=rescue), action), overridden.squeeze(1)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        proposal, output, state = self.inner.choose(obs, noise, mask, state)
        action, overridden = self.guard(obs, proposal)
        return action, {**output, "overridden": overridden}, state

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        obs, label = self.prepare(batch["obs"]), batch["danger"]
        next_obs = self.prepare(batch["next_obs"]) if self.options.look_ahead else None
        critic_loss = self.critic.loss(obs, self.layout.real_of(batch["action"]), label, next_obs)
        self.critic_optimizer.minimize(critic_loss)

        rescue_loss = self.critic.rescue_loss(obs, self.rescue(obs).tanh(), label)
        self.rescue_optimizer.minimize(rescue_loss)
        return {"critic_loss": critic_loss.detach(), "rescue_loss": rescue_loss.detach()}
