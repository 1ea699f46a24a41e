"""A reward that is learned from ranked pairs of snippets: T-REX (Brown et al., ICML 2019)."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional

from rlweave.envs.spaces import Codec, space_from_data, space_to_data
from rlweave.framework.batch import Batch, as_arrays, as_batch, as_dict
from rlweave.framework.errors import CheckpointError, ConfigError
from rlweave.framework.files import read_file, write_file
from rlweave.framework.options import Count, Natural, NonNegative, Positive, check
from rlweave.framework.tree import Tree, first_leaf, leaf_at, map_leaves
from rlweave.policies.compiling import CompiledUpdate
from rlweave.policies.device import usable_device
from rlweave.policies.modes import UpdateMode
from rlweave.policies.networks import mlp
from rlweave.policies.observations import Encoder, Preprocessor
from rlweave.policies.optimizer import Dial, Optimizer
from rlweave.policies.options import NetworkOptions

REWARD_FILE = "reward.pt"
_ROWS_AT_ONCE = 2048  # bounds the memory that a long run of images takes
_MOMENTS_RATE = 0.05


def ranking_loss(rewards: Tensor, magnitude_weight: float = 0.0) -> Tensor:
    """softplus(R_worse − R_better) + λ·Σ|r|, for rewards [..., 2, time] with the worse first."""
    worse, better = rewards.sum(-1).unbind(-1)
    return functional.softplus(worse - better) + magnitude_weight * rewards.abs().sum((-2, -1))


@dataclass(frozen=True, kw_only=True)
class RewardOptions(NetworkOptions):
    members: Count = 5
    """Networks in the ensemble."""
    learning_rate: NonNegative = 1e-4
    """The optimiser's step size."""
    weight_decay: NonNegative = 0.01
    """The weight in the loss of the squared weights, without the biases."""
    magnitude_weight: NonNegative = 0.0
    """The weight in the loss of a pair's absolute rewards."""
    clip: Positive = 10.0
    """The largest reward of one member, in units of its deviation."""
    action_cost: NonNegative = 0.1
    """Subtract this much of the squared norm of a Box action."""


class RewardEnsemble(nn.Module):
    """Networks that each score a state. Call it as `reward(obs, action, next_obs)`, on batches.

    Takes the fields of `RewardOptions` as keywords. `trainer` trains it on `SnippetPairs`.

    Args:
        centered: Subtract each member's running mean. Snippets of equal length leave that mean
            where chance put it, which may be at the clip. Turn it off if the data decide it.
    """

    reads = ("obs", "valid")
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        centered: bool = True,
        seed: int = 0,
        device: str | torch.device = "cpu",
        compile: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options, self.device = RewardOptions().merged(options), usable_device(device)
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = Codec(observation_space)
        self._boxes = [x.path for x in Codec(action_space, is_action=True).leaves if x.is_box]
        self.prepare = Preprocessor(self.observations, normalize=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(check("seed", seed, Natural))
            self.members = nn.ModuleList(self._member() for _ in range(self.options.members))
        self._is_centered = check("centered", centered, bool)
        self.register_buffer("mean", torch.zeros(self.options.members))
        self.register_buffer("deviation", torch.ones(self.options.members))
        self.to(self.device)
        self._updating = UpdateMode(list(self.members.eval().modules()))
        self._rate = Dial(self.options.learning_rate, self.device)
        self.optimizer = Optimizer(self.members.parameters(), self.options, self._rate)
        self._update: Callable[..., dict[str, Tensor]] = self.update
        if compile:
            self._update = CompiledUpdate(self.update, self.device, lambda: False, self.parameters)

    def _member(self) -> nn.Module:
        encoder = Encoder(self.prepare)
        width = encoder(self.prepare.dummy()).shape[1]
        is_reduced = self.options.precision == "bfloat16"
        head = mlp(width, self.options.hidden_sizes, 1, self.options.activation, reduced=is_reduced)
        return nn.Sequential(encoder, head, nn.Flatten(0))

    def fit_normalizer(self, obs: Any) -> None:
        """Standardise Box observations by these ones. Call it before training."""
        for path, normalizer in self.prepare.normalizers():
            normalizer.moments.add(rows := leaf_at(as_arrays(obs), path))
            normalizer.refresh(rows)

    def forward(self, obs: Any, action: Any, next_obs: Any) -> Tensor:
        """The rewards [rows] of transitions: of the state that each reached, less its action."""
        reward, action = self.state_rewards(next_obs), as_dict(as_batch(action))
        for path in self._boxes:
            squares = leaf_at(action, path).reshape(len(reward), -1).float().square()
            reward -= self.options.action_cost * squares.sum(1)
        return reward

    @torch.no_grad()
    def state_rewards(self, obs: Any) -> Tensor:
        """[rows]: the mean of the members, each standardised and clipped."""
        given = as_arrays(obs)
        rows, clip, parts = len(first_leaf(given)), self.options.clip, []
        for leaf in self.observations.leaves:
            if (shape := leaf_at(given, leaf.path).shape)[1:] != leaf.shape:
                raise ConfigError(
                    f"{leaf.name} is {list(shape)}, and this reward takes rows of "
                    f"{list(leaf.shape)}; give it a batch from the environment that it is for"
                )
        for first in range(0, rows, _ROWS_AT_ONCE):
            chunk = map_leaves(itemgetter(slice(first, first + _ROWS_AT_ONCE)), given)
            prepared = self.prepare(self._on_device(chunk))
            raw = torch.stack([member(prepared) for member in self.members], 1) - self.mean
            parts.append((raw / self.deviation.clamp(min=1e-8)).clamp(-clip, clip).mean(1))
        return torch.cat(parts).float().cpu()

    def _on_device(self, tree: Any) -> Tree:
        return map_leaves(lambda leaf: leaf.to(self.device), as_dict(as_batch(tree)))

    def learn(self, batch: Any, learning_rate: float | None = None) -> Batch:
        """Update every member once, each on its own pairs."""
        batch = self._on_device(batch)
        if batch["valid"].dim() != 4 or len(batch["valid"]) != len(self.members):
            raise ConfigError(
                f"feed this ensemble from SnippetPairs(…, members={len(self.members)})"
            )
        self._rate.set(self.options.learning_rate if learning_rate is None else learning_rate)
        with self._updating:
            return as_batch(self._update(batch))

    def update(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        valid, scores = batch["valid"], []
        for k, member in enumerate(self.members):
            obs = map_leaves(lambda leaf, k=k: leaf[k].flatten(0, 2), batch["obs"])
            scores.append(member(self.prepare(obs)))
        rewards = torch.stack(scores).view(valid.shape) * valid
        loss = ranking_loss(rewards, self.options.magnitude_weight).mean(1).sum()
        decay = sum(w.square().sum() for w in self.optimizer.trained if w.dim() > 1)
        self.optimizer.minimize(loss + self.options.weight_decay * decay)

        rewards, inner = rewards.detach(), (1, 2, 3)
        count = valid.sum(inner, keepdim=True)
        mean = rewards.sum(inner, keepdim=True) / count
        deviation = (((rewards - mean) * valid).square() / count).sum(inner).sqrt()
        rate = (1 / self.optimizer.step).clamp(min=_MOMENTS_RATE)
        self.deviation.lerp_(deviation, rate)
        if self._is_centered:
            self.mean.lerp_(mean.flatten(), rate)
        return {"loss": loss.detach() / len(self.members)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it without its optimiser, for `load_reward`."""
        weights = {k: x for k, x in self.state_dict().items() if not k.startswith("optimizer.")}
        spaces = {k: space_to_data(getattr(self, k)) for k in ("observation_space", "action_space")}
        content = {"options": self.options.to_dict(), **spaces, "weights": weights}
        write_file(Path(path), "reward", content)


def load_reward(path: str | os.PathLike[str], *, device: str = "cpu") -> RewardEnsemble:
    """The reward ensemble of a `trex` run's folder, or the one in a file."""
    file = Path(path) if Path(path).is_file() else Path(path, REWARD_FILE)
    if not file.is_file():
        raise CheckpointError(
            f"there is no reward in {path}; give the folder of a trex run that has finished "
            "learning its reward"
        )
    saved = read_file(file, "reward")
    spaces = (space_from_data(saved[key]) for key in ("observation_space", "action_space"))
    reward = RewardEnsemble(*spaces, device=device, **saved["options"])
    reward.load_state_dict(reward.state_dict() | saved["weights"])
    return reward
