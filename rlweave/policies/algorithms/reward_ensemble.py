"""A reward that is learned from ranked pairs of snippets: T-REX (Brown et al., ICML 2019)."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional

from rlweave.envs import Codec, space_from_data, space_to_data
from rlweave.framework import (
    Batch,
    CheckpointError,
    ConfigError,
    NonNegative,
    Positive,
    Range,
    as_batch,
    as_dict,
    check,
    leaf_at,
    map_leaves,
    read_file,
    write_file,
)
from rlweave.policies.core import Learner, NetworkOptions

REWARD_FILE = "reward.pt"
_ROWS_AT_ONCE = 2048  # bounds the memory that a long run of images takes
_MOMENTS_RATE = 0.05


def ranking_loss(rewards: Tensor, magnitude_weight: float = 0.0) -> Tensor:
    """softplus(R_worse − R_better) + λ·Σ|r|, for rewards [..., 2, time] with the worse first."""
    worse, better = rewards.sum(-1).unbind(-1)
    return functional.softplus(worse - better) + magnitude_weight * rewards.abs().sum((-2, -1))


@dataclass(frozen=True, kw_only=True)
class RewardOptions(NetworkOptions):
    """The keywords of `RewardEnsemble`."""

    normalize_observations: ClassVar[bool] = True

    members: Annotated[int, Range("between 1 and 100", 1, 100)] = 5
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

    def optimizer_keywords(self) -> dict[str, Any]:
        """Less `weight_decay`, which is in the loss."""
        return {k: x for k, x in super().optimizer_keywords().items() if k != "weight_decay"}


class RewardEnsemble(Learner[RewardOptions]):
    """Networks that each score a state. Call it as `reward(obs, action, next_obs)`, on batches.

    Takes `seed`, `device`, `compile` and the fields of `RewardOptions` as keywords. `trainer`
    trains it on `SnippetPairs`. Call `fit_normalizer(obs)` first.

    Args:
        centered: Subtract each member's running mean. Snippets of equal length leave that mean
            where chance put it, which may be at the clip. Snippets of unequal length decide it,
            and then it is kept.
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
        **options: Any,
    ) -> None:
        super().__init__(observation_space, RewardOptions(), **options)
        self.action_space, self._is_centered = action_space, check("centered", centered, bool)
        self._boxes = [x.path for x in Codec(action_space, is_action=True).leaves if x.is_box]
        with self.building():
            self.members = nn.ModuleList(self._member() for _ in range(self.options.members))
            self.register_buffer("mean", torch.zeros(self.options.members))
            self.register_buffer("deviation", torch.ones(self.options.members))
        self.optimizer = self.make_optimizer(self.members)

    def _member(self) -> nn.Module:
        encoder, width = self.make_encoder(None)
        return nn.Sequential(encoder, self.make_head("head", None, width, 1), nn.Flatten(0))

    def forward(self, obs: Any, action: Any, next_obs: Any) -> Tensor:
        """The rewards [rows] of transitions: of the state that each reached, less its action."""
        reward, action = self.state_rewards(next_obs), as_dict(as_batch(action))
        for path in self._boxes:
            squares = leaf_at(action, path).reshape(len(reward), -1).float().square()
            reward -= self.options.action_cost * squares.sum(1).to(reward.device)
        return reward

    @torch.no_grad()
    def state_rewards(self, obs: Any) -> Tensor:
        """[rows]: the mean of the members, each standardised and clipped."""
        clip, parts = self.options.clip, []
        for prepared in map(self.prepare, self.chunks(obs, _ROWS_AT_ONCE)):
            raw = torch.stack([member(prepared) for member in self.members], 1) - self.mean
            parts.append((raw / self.deviation.clamp(min=1e-8)).clamp(-clip, clip).mean(1))
        return torch.cat(parts).float().cpu()

    def learn(self, batch: Any, **scheduled: float) -> Batch:
        """Update every member once, each on its own pairs."""
        return super().learn(as_batch(batch), **scheduled)

    def check_batch(self, batch: dict[str, Any]) -> None:
        valid = batch.get("valid")
        if valid is None or valid.dim() != 4 or len(valid) != len(self.members):
            raise ConfigError(
                f"feed this ensemble from SnippetPairs(…, members={len(self.members)})"
            )

    def update(self, batch: dict[str, Any], *inputs: Any) -> dict[str, Tensor]:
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
            is_undecided = (valid[:, :, 0] == valid[:, :, 1]).all()
            self.mean.lerp_(mean.flatten() * is_undecided, rate)
        return {"loss": loss.detach() / len(self.members)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it without its optimiser, for `load_reward`."""
        spaces = {k: space_to_data(getattr(self, k)) for k in ("observation_space", "action_space")}
        options = {**self.options.to_dict(), "centered": self._is_centered}
        content = {"options": options, **spaces, "weights": self.weights()}
        write_file(Path(path), "reward", content)


def load_reward(path: str | os.PathLike[str], *, device: str = "cpu") -> RewardEnsemble:
    """The reward ensemble of a `trex` run's folder, or the one in a file, on `device`."""
    file = Path(path) if Path(path).is_file() else Path(path, REWARD_FILE)
    if not file.is_file():
        raise CheckpointError(
            f"there is no reward in {path}; give the folder of a trex run that has finished "
            "learning its reward"
        )
    saved = read_file(file, "reward")
    spaces = (space_from_data(saved[key]) for key in ("observation_space", "action_space"))
    reward = RewardEnsemble(*spaces, device=device, **saved["options"])
    reward.load_weights(saved["weights"])
    return reward
