"""Random network distillation (Burda et al., ICLR 2019): novelty as a predictor's error."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlweave.framework import ConfigError, Count, NonNegative, Positive, Tree, leaf_at, unflatten
from rlweave.policies.core import Learner, NetworkOptions, ignores_padding
from rlweave.policies.nn import Normalizer, shares, weighted_mean

_ROWS_AT_ONCE = 512  # bounds the memory that a long rollout of images takes


@dataclass(frozen=True, kw_only=True)
class RNDOptions(NetworkOptions):
    """The options of an `RNDModel`."""

    meaningful = ("activation", "observation_clip")

    learning_rate: NonNegative = 1e-4
    """The optimiser's step size. The higher it is, the sooner a novelty wears off."""
    hidden_sizes: tuple[Count, ...] = (64, 64)
    """Widths of the hidden layers."""
    embedding_size: Count = 32
    """Outputs of the random network, which the predictor learns."""
    observation_clip: Positive = 5.0
    """The largest standardised observation, in deviations."""


class RNDModel(Learner[RNDOptions]):
    """A fixed random network, and a predictor of it that errs where it has seen little.

    Takes `seed`, `device`, `compile` and the fields of `RNDOptions` as keywords. `trainer` trains
    it on `next_obs`. It standardises every element of an observation, pixels included.
    """

    def __init__(self, observation_space: Space, **options: Any) -> None:
        super().__init__(observation_space, RNDOptions(), **options)
        example, clip = self.prepare.dummy(), self.options.observation_clip
        with self.building():
            # A small grid keeps its own shape here, whichever way it is read.
            shapes = [
                x.shape if x.is_box and not x.is_image else leaf_at(example, x.path).shape[1:]
                for x in self.observations.leaves
            ]
            self.normalizers: Any = nn.ModuleList(Normalizer(shape, clip) for shape in shapes)
            self.target, self.predictor = self._network().requires_grad_(False), self._network()
        self.optimizer = self.make_optimizer(self.predictor)

    def _network(self) -> nn.Module:
        encoder, width = self.make_encoder(None)
        head = self.make_head("head", None, width, self.options.embedding_size)
        return nn.Sequential(encoder, head)

    def fit_normalizer(self, obs: Any) -> None:
        """Standardise by these observations too. `curiosity_rewarder` calls it."""
        for chunk in self.chunks(obs, _ROWS_AT_ONCE):
            prepared = self.prepare(chunk)
            for path, normalizer in zip(self.prepare.paths, self.normalizers, strict=True):
                rows = leaf_at(prepared, path).reshape(-1, *normalizer.mean.shape).numpy(force=True)
                normalizer.moments.add(rows)
                normalizer.refresh(rows)

    @torch.no_grad()
    def novelty(self, obs: Any) -> Tensor:
        """The predictor's mean squared error [rows] on each of a batch of observations."""
        return torch.cat([self._errors(chunk) for chunk in self.chunks(obs, _ROWS_AT_ONCE)]).cpu()

    def check_batch(self, batch: dict[str, Any]) -> None:
        if "next_obs" not in batch or not self.normalizers[0].moments.count:
            raise ConfigError(
                "RNDModel learns from next_obs, standardised by what it has been shown; put "
                "curiosity_rewarder before its trainer, or call fit_normalizer(obs) first"
            )
        self.require_rows(batch["next_obs"])

    @ignores_padding
    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
        loss = weighted_mean(self._errors(batch["next_obs"]), shares(batch.get("weight")))
        return {"loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}

    def _errors(self, obs: Tree) -> Tensor:
        prepared, paths = self.prepare(obs), self.prepare.paths
        scaled = []
        for k, normalizer in enumerate(self.normalizers):
            leaf = leaf_at(prepared, paths[k])
            scaled.append(normalizer(leaf.reshape(-1, *normalizer.mean.shape)).reshape(leaf.shape))
        x = unflatten(zip(paths, scaled, strict=True))
        return (self.predictor(x) - self.target(x)).square().mean(1)
