"""Acting in a learned space of actions (HyAR: Li et al., ICLR 2022).

An action is real parameters x and, optionally, one choice k. The inner policy gives a point
(e, u) in ±1 instead. k is the row of a learned table that is nearest to e; u is stretched onto the
latent bounds, and a VAE decodes it to x, given the state and that row.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlweave.envs import Codec
from rlweave.framework import (
    Batch,
    ConfigError,
    Count,
    NonNegative,
    Positive,
    Range,
    Tree,
    as_arrays,
    as_dict,
    first_leaf,
    require_room,
)
from rlweave.policies.core import Choice, NetworkOptions, Policy, PolicyWrapper
from rlweave.policies.nn import ActionVAE, ChoiceTable, kl_from_standard_normal

_LOSS_MEMORY = 100  # updates that the running losses average over


@dataclass(frozen=True, kw_only=True)
class LatentActionOptions(NetworkOptions):
    """The keywords of `LatentActionPolicy`."""

    meaningful = ("activation", "squash")

    actor_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that it sees; by default a simulator's actor's, or all (*)."""
    learning_rate: NonNegative = 1e-4
    """The step size of the VAE and the table."""
    hidden_sizes: tuple[Count, ...] = (256, 256, 256)
    """Widths of the encoder's layers, and of the decoder's. The first is the product."""
    latent_size: Count = 6
    """The width of z, which stands for an action's parameters."""
    embedding_size: Count = 6
    """The width of the table's rows, which stand for its choice."""
    squash: bool = False
    """Decode tanh(z) in place of z."""
    action_weight: NonNegative = 2.0
    """Weighs the mean squared error of the decoded parameters."""
    kl_weight: NonNegative = 0.5
    """Weighs the KL divergence, a mean over the dimensions of z."""
    dynamics_weight: NonNegative = 1.0
    """Weighs the mean squared error of the predicted change of state."""
    bound_quantile: Annotated[float, Range("between 0 and 0.49", 0, 0.49)] = 0.02
    """The share of encoded actions that lies beyond each latent bound."""
    stale_ratio: Positive = 4.0
    """A stored latent is stale once its error passes this many times the running loss."""
    relabel_noise: NonNegative = 0.1
    """The deviation of the noise on a row of the table that replaces a stored point."""
    action_noise: NonNegative = 0.0
    """The deviation of the exploration noise after decoding, where the range is [-1, 1]."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden_sizes:
            raise ConfigError("the VAE needs a hidden layer; give hidden_sizes at least one width")


def latent_space(
    action_space: Space, *, latent_size: int = 6, embedding_size: int = 6
) -> spaces.Box:
    """The action space of the policy inside a `LatentActionPolicy`.

    `latent_size` and `embedding_size` must be those of that policy's options.
    """
    leaves = Codec(action_space, is_action=True).leaves
    boxes, others = [x for x in leaves if x.is_box], [x for x in leaves if not x.is_box]
    if not boxes or [type(leaf.space) for leaf in others] not in ([], [spaces.Discrete]):
        raise ConfigError(
            "latent actions need Box parameters and at most one Discrete choice, but action is "
            f"{action_space}; use ppo"
        )
    for leaf in boxes:
        if not np.isfinite(leaf.bounds()).all():
            raise ConfigError(
                f"latent actions are decoded to their bounds, but {leaf.name} is unbounded "
                f"({leaf.space}); give the space its real bounds, or use ppo"
            )
    size = embedding_size * len(others) + latent_size
    sizes = {"latent_size": latent_size, "embedding_size": embedding_size}
    require_room(1024 * size, "a latent action", sizes)
    return spaces.Box(-1.0, 1.0, (size,))


class LatentActionPolicy(PolicyWrapper[LatentActionOptions]):
    """Decodes the actions of `inner`, a policy over `latent_space(action_space)`.

    Takes `seed`, `device`, `compile` and the fields of `LatentActionOptions` as keywords. `learn`
    trains the VAE and the table. `inner` learns from batches that have been through `relabel`.
    """

    low: Tensor
    high: Tensor
    running_losses: Tensor  # of the action and of the dynamics

    def __init__(self, inner: Policy[Any], action_space: Space, **options: Any) -> None:
        super().__init__(inner, LatentActionOptions(), action_space=action_space, **options)
        size, embedding = self.options.latent_size, self.options.embedding_size
        if inner.action_space != (
            wanted := latent_space(action_space, latent_size=size, embedding_size=embedding)
        ):
            raise ConfigError(
                f"the inner policy acts in {inner.action_space}, and the latent space is {wanted}; "
                "build it on latent_space(action_space), with the same sizes"
            )
        if any(leaf.is_image for leaf in self.observations.leaves):
            raise ConfigError(
                "the VAE predicts the change of the observation, which cannot hold images; "
                "give it features, or use td3 or ppo"
            )
        self.split = embedding * self.layout.choices  # where e ends and u begins
        self.noise_size = inner.noise_size + self.layout.reals
        with self.building():
            self.flatten, states = self.make_encoder(None)
            self.vae = ActionVAE(self.layout.reals, size, states + self.split, states, self.options)
            self.table = ChoiceTable(self.layout.logits, embedding) if self.split else None
            self.register_buffer("low", -torch.ones(size))
            self.register_buffer("high", torch.ones(size))
            self.register_buffer("running_losses", torch.zeros(2))
        self.optimizer = self.make_optimizer(self.vae, self.table)
        self._relabel = self.compiled(self._relabelled)

    # Acting

    def draw_noise(self, rng: np.random.Generator, rows: int, **exploration: Any) -> np.ndarray:
        own = rng.standard_normal((rows, self.layout.reals), np.float32)
        inners = self.inner.draw_noise(rng, rows, **exploration)
        return np.concatenate([as_arrays(inners), own * np.float32(self.options.action_noise)], 1)

    def choose(self, obs: Tree, noise: Tensor, mask: Tensor | None, state: Tensor | None) -> Choice:
        width = self.inner.noise_size
        latent, output, state = self.inner.choose(obs, noise[:, :width], None, state)
        choice = self._nearest(latent, mask) if self.split else None
        # The condition holds the row itself, as in training, and not the point that was near it.
        condition = self._condition(self.flatten(self.prepare(obs)), choice)
        real = self.vae.decode(self._stretched(latent), condition) + noise[:, width:]
        return self.layout.to_action(choice, real), {**output, "latent": latent}, state

    def _nearest(self, latent: Tensor, mask: Tensor | None) -> Tensor:
        assert self.table is not None
        return self.layout.by_choice(self.table.closeness(latent[:, : self.split]), mask).argmax(2)

    def _condition(self, state: Tensor, choice: Tensor | None) -> Tensor:
        if self.table is None or choice is None:
            return state
        return torch.cat([state, self.table(choice[:, 0])], 1)

    def _stretched(self, latent: Tensor) -> Tensor:
        """z for a latent action's u."""
        return self.low + (latent[:, self.split :] + 1.0) * ((self.high - self.low) * 0.5)

    # Learning

    def _read(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """A batch's parameters, conditions and changes of state."""
        state, after = (self.flatten(self.prepare(batch[key])) for key in ("obs", "next_obs"))
        choice = self.layout.choice_of(batch["action"]) if self.split else None
        return self.layout.real_of(batch["action"]), self._condition(state, choice), after - state

    def _encoded(self, real: Tensor, condition: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A sample of what the decoder takes, and its KL divergence."""
        mean, log_std = self.vae.encode(real, condition)
        z = mean + log_std.exp() * noise
        return z.tanh() if self.options.squash else z, kl_from_standard_normal(mean, log_std)

    def learn(self, batch: Any, **scheduled: float) -> Batch:
        if "steps" in as_dict(batch):
            raise ConfigError("the VAE predicts single steps; give it a buffer with n_step=1")
        return super().learn(batch, **scheduled)

    def update_inputs(self, rows: int) -> tuple[Any, ...]:
        return (self.normal(rows, self.options.latent_size),)

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        options = self.options
        real, condition, change = self._read(batch)
        z, kl = self._encoded(real, condition, inputs[0])
        action, dynamics = (x.mean() for x in self.vae.errors(z, condition, real, change))
        kl = kl.mean()
        loss = options.action_weight * action + options.dynamics_weight * dynamics
        loss = loss + options.kl_weight * kl
        grad_norm = self.optimizer.minimize(loss)
        with torch.no_grad():
            share = 1 / self.optimizer.step.clamp(max=_LOSS_MEMORY)
            self.running_losses.lerp_(torch.stack([action, dynamics]), share)
        losses = {"loss": loss, "action_loss": action, "dynamics_loss": dynamics, "kl": kl}
        return {**{name: x.detach() for name, x in losses.items()}, "grad_norm": grad_norm}

    @torch.no_grad()
    def fit_bounds(self, batch: Any) -> None:
        """Set the latent bounds to quantiles of z, sampled for these transitions."""
        real, condition, _ = self._read(self.on_device(batch))
        z, _ = self._encoded(real, condition, *self.update_inputs(len(real)))
        share = self.options.bound_quantile
        low, high = np.quantile(z.numpy(force=True), [share, 1 - share], axis=0)
        self.low.copy_(torch.from_numpy(low))
        self.high.copy_(torch.from_numpy(high))

    def relabel(self, batch: Any) -> dict[str, Tensor]:
        """`latent`: for each stored transition, a latent action that stands for it now.

        That is the stored one, if it still does. The rest says what share did not.
        """
        batch = self.on_device(batch)
        if "latent" not in batch.get("inference_output", ()):
            raise ConfigError(
                "the batch has no stored latents; collect with the LatentActionPolicy"
            )
        rows = len(first_leaf(batch["obs"]))
        with torch.no_grad():
            return self._relabel(batch, self.normal(rows, self.split + self.options.latent_size))

    def _relabelled(self, batch: dict[str, Any], noise: Tensor) -> dict[str, Tensor]:
        stored, split = batch["inference_output"]["latent"], self.split
        real, condition, change = self._read(batch)
        action, dynamics = self.vae.errors(self._stretched(stored), condition, real, change)
        if "steps" in batch:  # over several steps, the change is not this action's alone
            dynamics = dynamics * (batch["steps"] == 1)
        # The action's own error finds what the dynamics may miss: a latent that never was this
        # action's, as in the random steps.
        limits = self.options.stale_ratio * self.running_losses
        is_stale = (action > limits[0]) | (dynamics > limits[1])
        z, _ = self._encoded(real, condition, noise[:, split:])
        fresh = 2 * (z - self.low) / (self.high - self.low).clamp(min=1e-6) - 1
        latent = torch.where(is_stale[:, None], fresh, stored[:, split:])
        shares = {"stale_parameters": is_stale.float().mean()}
        if split:
            nearest = self._nearest(stored, batch.get("action_mask"))
            has_moved = nearest != self.layout.choice_of(batch["action"])
            fresh = condition[:, -split:] + self.options.relabel_noise * noise[:, :split]
            latent = torch.cat([torch.where(has_moved, fresh, stored[:, :split]), latent], 1)
            shares["stale_choices"] = has_moved.float().mean()
        return {"latent": latent.clamp(-1.0, 1.0), **shares}
