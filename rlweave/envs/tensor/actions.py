"""Actions on a device: made legal, drawn at random, and their masks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlweave.envs.spaces import Codec, Leaf
from rlweave.envs.tensor.checks import TensorChecks
from rlweave.envs.tensor.episode_log import Check, finite, holds
from rlweave.framework.devices import to_device, torch_dtype, torch_generator
from rlweave.framework.tree import Tree


class Actions:
    def __init__(self, codec: Codec, checks: TensorChecks) -> None:
        self._codec, self._checks = codec, checks
        self.limits = [_limits(leaf, checks.device) for leaf in codec.leaves]
        self._dtypes = [torch_dtype(leaf.space.dtype) for leaf in codec.leaves]
        self.choice_sizes: list[int] = codec.choice_sizes.tolist()

    def legal(self, action: Tree) -> tuple[list[Tensor], list[Check]]:
        """The leaves as they will run, and what to check when the step is read."""
        leaves, checks = [], []
        for leaf, (low, high) in zip(self._codec.leaves, self.limits, strict=True):
            part = self._checks.part(leaf.name, action, leaf.path)
            given = self._checks.cast(leaf.name, part, leaf.shape, low.dtype)
            if leaf.is_box:
                checks.append(finite(leaf.name, given, "the policy has diverged; lower its rate"))
                given = given if np.dtype(leaf.space.dtype).kind == "f" else given.round()
            leaves.append(given.clamp(low, high))
            if not leaf.is_box:  # a wrong index would end a GPU's process before it could be named
                wrong = f"is not in {leaf.space}; correct the policy or the middleware that set it"
                checks.append(holds(leaf.name, leaves[-1] == given, wrong))
        return leaves, checks

    def for_simulator(self, leaves: list[Tensor]) -> Any:
        """Copies, which it may change."""
        copies: Any = [x.to(self._dtypes[k], copy=True) for k, x in enumerate(leaves)]
        return self._codec.nest(copies)

    def sample(self, rng: np.random.Generator, mask: Tensor | None) -> Tree:
        """Uniformly random, and legal under the mask. Unbounded elements are normal."""
        rows, device = self._checks.rows, self._checks.device
        how: Any = {"generator": torch_generator(rng, device), "device": device}
        scores = torch.rand(rows, sum(self.choice_sizes), **how)
        scores = scores if mask is None else scores.masked_fill(~mask, -1)
        pieces, leaves = iter(scores.split(self.choice_sizes or 1, 1)), []
        for leaf, (low, high) in zip(self._codec.leaves, self.limits, strict=True):
            if leaf.is_box:
                uniform = torch.rand(rows, *leaf.shape, **how)
                normal = torch.randn(rows, *leaf.shape, **how)
                margin = 0.0 if np.dtype(leaf.space.dtype).kind == "f" else 0.5  # for the two ends
                inside = low - margin + uniform * (high - low + 2 * margin)
                above = torch.where(high.isfinite(), inside, low + normal.abs())
                below = torch.where(high.isfinite(), high - normal.abs(), normal)
                leaves.append(torch.where(low.isfinite(), above, below))
            else:
                chosen = torch.stack([next(pieces).argmax(1) for _ in range(leaf.size)], 1)
                leaves.append(low + chosen.view(rows, *leaf.shape))
        return self._codec.to_tree(leaves)

    def flat_mask(self, field: str, parts: list[Any]) -> Tensor:
        """A copy, with one flag for each discrete value."""
        checks = self._checks
        flat = torch.cat([checks.tensor(field, x, None).reshape(checks.rows, -1) for x in parts], 1)
        if flat.dtype.is_signed:  # a mask to add to logits would mean the opposite
            checks.require(field, flat >= 0, "must give 1 or True for each legal value, and else 0")
        return checks.tensor(field, flat, (sum(self.choice_sizes),)).bool()

    def has_legal(self, mask: Tensor) -> Tensor:
        return torch.stack([x.any(1) for x in mask.split(self.choice_sizes, 1)]).all(0)


def _limits(leaf: Leaf, device: torch.device) -> list[Tensor]:
    if leaf.is_box:
        ends = leaf.bounds()
    else:
        first, sizes = leaf.choices()
        ends = first, first + sizes - 1
    return [to_device(x.astype(leaf.dtype).reshape(leaf.shape), device) for x in ends]
