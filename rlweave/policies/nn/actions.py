"""Between the environment's actions and the flat form that networks work in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError
from rlweave.framework.tree import Tree, leaf_at, unflatten

ILLEGAL = -1e9  # a logit with no probability that still keeps entropies and gradients finite


class ActionLayout(nn.Module):
    """An action as `choice` [batch, choices], counted from 0, and `real` [batch, reals].

    `real` is scaled so that [-1, 1] spans each bounded element. Unbounded ones are not scaled.
    """

    starts: Tensor
    table: Tensor
    exists: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.parts = [(leaf.path, leaf.shape, leaf.size, leaf.is_box) for leaf in codec.leaves]
        sizes = codec.choice_sizes
        starts = [leaf.choices()[0] for leaf in codec.leaves if not leaf.is_box]
        bounds = [leaf.bounds() for leaf in codec.leaves if leaf.is_box]
        low, high = np.concatenate([np.zeros((2, 0)), *bounds], axis=1)
        bounded = np.isfinite(high - low)
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self.choices, self.logits, self.reals = len(sizes), int(sizes.sum()), len(low)
        self.widest = int(sizes.max(initial=0))
        self.is_ragged = self.choices * self.widest != self.logits
        self.is_offset = any(start.any() for start in starts)
        exists = np.arange(self.widest) < sizes[:, None]
        buffers = {
            "starts": np.concatenate([np.zeros(0, np.int64), *starts]),
            "table": np.maximum(exists.cumsum() - 1, 0),
            "exists": exists,
            "low": low,
            "high": high,
            "centre": (top + bottom) / 2,
            "radius": np.maximum((top - bottom) / 2, 1e-30),
        }
        for name, array in buffers.items():
            tensor = torch.from_numpy(array)
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            self.register_buffer(name, tensor, persistent=False)

    def by_choice(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, logits] as [batch, choices, widest], with illegal and spare entries shut."""
        if mask is not None:
            logits = torch.where(mask, logits, ILLEGAL)
        if not self.is_ragged:
            return logits.reshape(-1, self.choices, self.widest)
        table = logits.index_select(1, self.table).reshape(-1, self.choices, self.widest)
        return torch.where(self.exists, table, ILLEGAL)

    def to_action(self, choice: Tensor | None = None, real: Tensor | None = None) -> Tree:
        """The action in the environment's units, clipped to its bounds."""
        flat: dict[bool, Any] = {False: choice, True: real}
        if choice is not None and self.is_offset:
            flat[False] = choice + self.starts
        if real is not None:
            flat[True] = (real * self.radius + self.centre).clamp(self.low, self.high)
        used, leaves = {False: 0, True: 0}, []
        for path, shape, size, is_box in self.parts:
            part = flat[is_box]
            if size < part.shape[1]:
                part = part[:, used[is_box] : used[is_box] + size]
            leaves.append((path, part if len(shape) == 1 else part.reshape(-1, *shape)))
            used[is_box] += size
        return unflatten(leaves)

    def choice_of(self, action: Tree) -> Tensor:
        choice = self._joined(action, False).long()
        return choice - self.starts if self.is_offset else choice

    def real_of(self, action: Tree) -> Tensor:
        return (self._joined(action, True).float() - self.centre) / self.radius

    def features_of(self, action: Tree) -> Tensor:
        """As a network's input: each choice one-hot, [batch, choices · widest], then the reals."""
        parts = [self.real_of(action)] if self.reals else []
        if self.choices:
            values = torch.arange(self.widest, device=self.starts.device)
            parts.insert(0, (self.choice_of(action)[:, :, None] == values).flatten(1).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _joined(self, action: Tree, boxes: bool) -> Tensor:
        parts = [leaf_at(action, p).reshape(-1, n) for p, _, n, box in self.parts if box == boxes]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def require_one_discrete(codec: Codec, algorithm: str) -> None:
    if not codec.is_plain or type(codec.space).__name__ != "Discrete":
        boxes = all(leaf.is_box for leaf in codec.leaves)
        raise ConfigError(
            f"{algorithm} needs a Discrete action space, but action is {codec.space}; "
            f"use {'sac, td3 or ppo' if boxes else 'ppo or pg'}"
        )


def require_bounded_boxes(codec: Codec, algorithm: str) -> None:
    for leaf in codec.leaves:
        if not leaf.is_box:
            raise ConfigError(
                f"{algorithm} needs Box actions, but {leaf.name} is {leaf.space}; "
                f"use {'dqn or ' if not leaf.path and not leaf.shape else ''}ppo"
            )
        if not np.isfinite(leaf.bounds()).all():
            raise ConfigError(
                f"{algorithm} scales its actions to their bounds, but {leaf.name} is unbounded "
                f"({leaf.space}); give the space its real bounds (for a tensor simulator, with "
                "action_bound), or use ppo"
            )


def best_legal(q: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, 1]: where each row of `q` [batch, actions] is highest, among its legal actions."""
    return (q if mask is None else torch.where(mask, q, -torch.inf)).argmax(1, keepdim=True)
