"""Between a task's units and those that a critic learns in."""

from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.devices import widest
from rlweave.policies.core.peers import Peers
from rlweave.policies.nn.losses import shares, weighted_mean
from rlweave.policies.nn.returns import n_step_target

_MEMORY = 1_000  # updates that the statistics average over
_LARGEST = 5.0  # what a rare reward becomes, however rare it is
_RESOLUTION = 1e-5  # of the offset. A spread below this is rounding, and must teach nothing.


class ValueScale(nn.Module):
    """A value is `offset + unit` times the critic's output, so the critic never meets a unit.

    `offset` is the best constant guess of the value, and `unit` follows that guess's errors.
    No reward is shifted: an episode's last step gives the offset up, so what is best stays best.

    Until its first `fit`, and always if it is not on, it only applies `reward_scale`.

    Args:
        of_returns: The critic's targets are a batch's `returns`, not made from its rewards.
    """

    offset: Tensor
    unit: Tensor
    means: Tensor  # of the reward, of the offset's share in it, and of the error's size and square
    fits: Tensor

    def __init__(self, options: Any, peers: Peers, device: torch.device, of_returns: bool) -> None:
        super().__init__()
        self.gamma, self.gain = getattr(options, "gamma", 1.0), getattr(options, "reward_scale", 1)
        self.peers, self.of_returns = peers, of_returns
        self.register_buffer("offset", torch.zeros((), device=device))
        self.register_buffer("unit", torch.ones((), device=device))
        self.register_buffer("means", torch.zeros(2, 2, dtype=widest(device), device=device))
        self.register_buffer("fits", torch.zeros((), dtype=widest(device), device=device))
        self.is_wanted = getattr(options, "normalize_values", False)
        self.switch(self.is_wanted)

    def switch(self, is_on: bool) -> None:
        """Its statistics are among the weights only while it is on."""
        self.is_on = is_on
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer, persistent=is_on)

    def forward(self, output: Tensor) -> Tensor:
        """A critic's output, in the task's units."""
        output = output if self.gain == 1 else output / self.gain
        return self.offset + self.unit * output if self.is_on else output

    def normalized(self, value: Tensor) -> Tensor:
        """A value or a return, in the critic's units."""
        return self.scaled(value - self.offset if self.is_on else value)

    def scaled(self, difference: Tensor) -> Tensor:
        """A difference of values, such as an advantage, in the critic's units."""
        if self.is_on:  # while nothing has varied, there is nothing to learn
            difference = difference * torch.where(self.unit > 0, 1 / self.unit, 0.0)
        return difference if self.gain == 1 else difference * self.gain

    def rewards(self, batch: dict[str, Any]) -> Tensor:
        """The batch's rewards, for a target that bootstraps from the critic's own outputs."""
        reward = batch["reward"]
        if self.is_on:
            owed = self.offset * self._share_of_offset(batch)
            if "steps" in batch:  # the first of a row's rewards is not discounted
                owed = nn.functional.pad(owed[:, None], (0, reward.shape[1] - 1))
            reward = reward - owed
        return self.scaled(reward)

    def _share_of_offset(self, batch: dict[str, Any]) -> Tensor:
        """What bootstrapping does not bring back."""
        kept = self.gamma ** batch["steps"] if "steps" in batch else self.gamma
        return torch.where(batch["terminated"].bool(), 1.0, 1 - kept)

    @torch.no_grad()
    def fit(self, batch: dict[str, Any], *, may_shrink: bool = True) -> None:
        """Follow this batch's statistics. Call it once in an update, before any other method.

        Args:
            may_shrink: If false, the scale stays as it is unless the unit would grow. Once a task
                is solved its returns hardly vary, and a unit that followed them would erase the
                values of the failures, which only a replay would show again.
        """
        if not self.is_on:
            return
        if self.of_returns:
            reward, share = batch["returns"], torch.ones_like(batch["returns"])
        else:
            reward, share = batch["reward"], self._share_of_offset(batch)
            if "steps" in batch:
                how = {"gamma": self.gamma, "steps": batch["steps"]}
                reward = n_step_target(reward, torch.zeros_like(share), batch["terminated"], **how)
        rows = torch.stack([reward, share]).to(self.means.dtype)
        weights = shares(batch["weight"].to(rows.dtype)) if "weight" in batch else None
        rate = 1 / self.fits.add_(1).clamp(max=_MEMORY)

        def followed(means: Tensor, pair: Any) -> Tensor:
            now = torch.stack([weighted_mean(each, weights) for each in pair])
            return means.lerp(self.peers.mean(now), rate)

        centre = followed(self.means[0], rows)
        leaving = centre[1].clamp(min=1e-3)  # one over the horizon, which must be finite
        offset = centre[0] / leaving
        error = (rows[0] - offset * rows[1]).abs()
        spread = followed(self.means[1], (error, error * error))
        # Where most errors are 0, this ratio is the size of the others.
        largest = torch.where(spread[0] > 0, spread[1] / spread[0], 0.0)
        deviation = (spread[1] / (leaving * (2 - leaving))).sqrt()  # of their discounted sum
        unit = torch.maximum(deviation, largest / _LARGEST)
        unit = unit * (unit > offset.abs() * _RESOLUTION)
        if not may_shrink:
            stays = (self.fits > 1) & (self.unit > unit)
            offset, unit = self.offset.where(stays, offset), self.unit.where(stays, unit)
        self.means.copy_(torch.stack([centre, spread]))
        self.offset.copy_(offset)
        self.unit.copy_(unit)
