"""Rainbow (Hessel et al., AAAI 2018), by default with quantiles (Dabney et al., AAAI 2018)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, Count, Fraction, NonNegative, Positive, Range, Tree
from rlweave.policies.core import Choice, Policy, PolicyOptions, Target
from rlweave.policies.nn import (
    Dueling,
    ExtraLoss,
    NoisyLayer,
    NoisyNetwork,
    best_legal,
    epsilon_noise,
    n_step_atoms,
    normal_noise,
    projected,
    quantile_loss,
    require_one_discrete,
    with_extra,
)


@dataclass(frozen=True, kw_only=True)
class RainbowOptions(PolicyOptions):
    """The keywords of `RainbowPolicy`."""

    meaningful: ClassVar[tuple[str, ...]] = ("activation", "support", "atoms", "dueling")

    atoms: Annotated[int, Range("between 1 and 1,000", 1, 1_000)] = 32
    """Atoms in each action's distribution of returns. With 1, it learns a plain value."""
    support: tuple[float, ...] | None = None
    """The lowest and highest return, as -10 10, for fixed atoms (C51) in place of quantiles."""
    double: bool = True
    """Choose the next action with the online network, and value it with the target."""
    dueling: bool = True
    """Split the last layer into a state value and advantages."""
    noisy: bool = True
    """Explore by learned noise on the weights."""
    initial_noise: Positive = 0.5
    """The first deviation of that noise, times the root of a layer's inputs."""
    learning_rate: NonNegative = 1e-3
    """The optimiser's step size, unless a schedule gives one."""
    max_grad_norm: Positive | None = 10.0
    """Scale the gradient down to this norm."""
    target_period: Count = 100
    """Updates between two changes of the target network."""
    tau: Fraction = 1.0
    """How far the target moves each time; 1 copies."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (ends := self.support) is not None and (len(ends) != 2 or ends[0] >= ends[1]):
            raise ConfigError(f"support is the lowest return, then the highest, not {ends}")
        if ends is not None and self.atoms < 2:
            raise ConfigError("a support needs two atoms or more; raise atoms, or leave it out")


class _Critic(nn.Module):
    """Gives [batch, actions, atoms]: quantiles, or logits."""

    def __init__(self, encoder: nn.Module, head: NoisyNetwork, options: RainbowOptions) -> None:
        super().__init__()
        self.encoder, self.head, self.atoms = encoder, head, options.atoms
        self.last = Dueling() if options.dueling else nn.Identity()

    def forward(self, prepared: Tree, noise: Tensor) -> Tensor:
        return self.last(self.head(self.encoder(prepared), noise).unflatten(1, (-1, self.atoms)))


class RainbowPolicy(Policy[RainbowOptions]):
    """Takes `seed`, `device`, `compile` and the fields of `RainbowOptions` as keywords.

    `critic` gives the atoms of each action in turn; with `dueling`, the state's come first. It is
    made noisy as a whole, as if it were one layer.
    """

    returns: Tensor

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
        super().__init__(observation_space, action_space, RainbowOptions(), **options)
        require_one_discrete(self.actions, "Rainbow")
        own = self.options
        if own.support is not None:  # which gives the values their scale, in the task's units
            self.value_scale.is_wanted = False
            self.value_scale.switch(False)
        outputs = (self.layout.logits + own.dueling) * own.atoms
        with self.building():
            encoder, width = self.make_encoder(encoder)
            head = self.make_head("critic", critic, width, outputs)
            layers = list(head) if critic is None else [head]
            for k, layer in enumerate(layers if own.noisy else ()):
                if critic is not None:
                    layers[k] = NoisyLayer(layer, width, outputs, own.initial_noise)
                elif isinstance(layer, nn.Linear):
                    sizes = layer.in_features, layer.out_features
                    layers[k] = NoisyLayer(layer, *sizes, own.initial_noise)
            self.critic = _Critic(encoder, NoisyNetwork(*layers), own)
            self.extra_loss = extra_loss
            if own.support is not None:
                returns = torch.linspace(own.support[0], own.support[1], own.atoms)
                self.register_buffer("returns", returns, persistent=False)
        self.normals = self.critic.head.noise_size
        self.noise_size = self.normals + self.layout.logits
        self.target = Target(self.critic, self.device)
        self.optimizer = self.make_optimizer(self.critic, extra_loss)

    def _means(self, atoms: Tensor) -> Tensor:
        if self.options.support is None:
            return atoms.mean(-1)
        return (atoms.softmax(-1) * self.returns).sum(-1)

    def q_values(self, obs: Any) -> Tensor:
        """[batch, actions], with gradients and without noise, in the task's units."""
        no_noise = torch.zeros(1, self.normals, device=self.device)
        return self.value_scale(self._means(self.critic(self.prepare(obs), no_noise)))

    def draw_noise(self, rng: np.random.Generator, rows: int, epsilon: float = 0.0) -> Any:
        noise = normal_noise(rng, (rows, self.noise_size))  # for the layers, then for the actions
        noise[:, self.normals :] = epsilon_noise(rng, (rows, self.layout.logits), epsilon)
        return noise

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        q = self._means(self.critic(self.prepare(obs), noise[:, : self.normals]))
        return self.layout.to_action(best_legal(q + noise[:, self.normals :], mask)), {}, None

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        self.target.rate.set(self.options.tau * self.is_due(self.options.target_period))
        return (self.normal(3, 1, self.normals),)  # each pass has one draw for the whole batch

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        (noise,), support, output = inputs, self.options.support, {}
        self.value_scale.fit(batch)
        with torch.no_grad():
            next_obs = self.prepare(batch["next_obs"])
            valued = self.target(next_obs, noise[0])
            choosing = self.critic(next_obs, noise[1]) if self.options.double else valued
            best = best_legal(self._means(choosing), batch.get("next_action_mask"))
            next_atoms = _of_action(valued, best)
            targets = n_step_atoms(
                self.value_scale.rewards(batch),
                next_atoms if support is None else self.returns.expand_as(next_atoms),
                batch["terminated"],
                gamma=self.gamma,
                steps=batch.get("steps"),
            )
        taken = self.layout.choice_of(batch["action"])
        atoms = _of_action(self.critic(self.prepare(batch["obs"]), noise[2]), taken)
        if support is None:
            errors = quantile_loss(atoms, targets) * self.options.atoms
        else:
            probs = next_atoms.softmax(1)
            wanted = projected(targets, probs, *support)
            errors = (wanted.xlogy(wanted) - wanted * atoms.log_softmax(1)).sum(1)  # the KL
            is_outside = (targets < support[0]) | (targets > support[1])
            output["outside_support"] = (probs * is_outside).sum(1).mean()
        loss = (errors * batch["weight"] if "weight" in batch else errors).mean()
        loss = with_extra(loss, self.extra_loss, self, batch)
        output["grad_norm"] = self.optimizer.minimize(loss)
        self.target.follow()
        q, priority = self._means(atoms.detach()).mean(), errors.detach().clamp(min=0.0)
        return {**output, "loss": loss.detach(), "q": self.value_scale(q), "priority": priority}


def _of_action(atoms: Tensor, action: Tensor) -> Tensor:
    """From [batch, actions, atoms] and [batch, 1] to [batch, atoms]."""
    return atoms.gather(1, action[:, :, None].expand(-1, -1, atoms.shape[2])).squeeze(1)
