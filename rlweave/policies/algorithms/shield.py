"""A shield: a learned danger critic, and a rescue policy that takes over where it says so.

The method has no paper; it comes from a public fork of rlkit.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework import Fraction, NonNegative, Tree, map_leaves
from rlweave.policies.core import Choice, NetworkOptions, Policy, PolicyWrapper
from rlweave.policies.nn import require_bounded_boxes


@dataclass(frozen=True, kw_only=True)
class ShieldOptions(NetworkOptions):
    """The keywords of `ShieldedPolicy`."""

    meaningful = ("activation", "threshold")

    learning_rate: NonNegative = 1e-3
    """The step size of the danger critic and of the rescue policy."""
    threshold: Fraction = 0.7
    """The danger from which the rescue policy may take over."""


class _DangerCritic(nn.Module):
    """D(s, a), [batch, 1], between 0 and 1. Actions are in [-1, 1]."""

    def __init__(self, encoder: nn.Module, head: nn.Sequential) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head
        # Until it has learned it rates all actions alike, so it overrides none.
        for weight in head[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, prepared: Tree, action: Tensor) -> Tensor:
        return self.head(torch.cat([self.encoder(prepared), action], 1)).sigmoid()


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
        reals = self.layout.reals
        with self.building():
            encoder, width = self.make_encoder(None)
            self.critic = _DangerCritic(encoder, self.make_head("critic", None, width + reals, 1))
            encoder, width = self.make_encoder(None)
            self.rescue = nn.Sequential(encoder, self.make_head("rescue", None, width, reals))
        self.critic_optimizer = self.make_optimizer(self.critic)
        self.rescue_optimizer = self.make_optimizer(self.rescue)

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
        danger = self.critic(obs, self.layout.real_of(batch["action"])).squeeze(1)
        critic_loss = (danger - label).square().mean()
        self.critic_optimizer.minimize(critic_loss)

        is_dead = (label > 0).float()
        danger = self.critic(obs, self.rescue(obs).tanh()).squeeze(1)
        rescue_loss = (danger * is_dead).sum() / is_dead.sum().clamp(min=1.0)
        self.rescue_optimizer.minimize(rescue_loss)
        return {"critic_loss": critic_loss.detach(), "rescue_loss": rescue_loss.detach()}
