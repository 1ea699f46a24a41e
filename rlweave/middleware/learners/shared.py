"""What the processes keep equal, besides their gradients: counters, weights and statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlweave.cluster.group import Group
from rlweave.framework import WiringError
from rlweave.policies import Learner, Moments

_COUNTERS = ("env_step", "env_episode")
_ORIGIN = 1  # the row of a Moments' state that is no sum


class Counters:
    """Each process counts its own steps and episodes, and `share` adds the others'."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._shared: dict[str, int] = {}

    def begin(self, ctx: Any) -> None:
        self._shared = {name: getattr(ctx, name) for name in _COUNTERS if hasattr(ctx, name)}

    def share(self, ctx: Any) -> None:
        new = [getattr(ctx, name) - before for name, before in self._shared.items()]
        totals = self._group.exchange("the end of a collection", *new).sum(0)
        for name, total in zip(self._shared, totals, strict=True):
            self._shared[name] += int(total)
            setattr(ctx, name, self._shared[name])


class Weights:
    def __init__(
        self, group: Group, learners: Sequence[Learner[Any]], objects: Sequence[Any]
    ) -> None:
        self._group, self._learners, self._objects = group, learners, objects
        self._moments: list[Moments] = []
        self._shared: list[np.ndarray] = []  # each one's sums, when all last had the same

    def take_leaders(self) -> None:
        """They were built alike, but a user's own networks may have been drawn differently."""
        for used in self._objects:
            if isinstance(used, nn.Module | Moments):
                is_learner = isinstance(used, Learner)
                own = used.weights() if isinstance(used, Learner) else used.state_dict()
                own = {k: x.cpu() if isinstance(x, Tensor) else x for k, x in own.items()}
                state = self._group.taken_from(0, "the start", own)
                if not self._group.is_leader:
                    getattr(used, "load_weights" if is_learner else "load_state_dict")(state)

    def begin(self) -> None:
        modules = [module for learner in self._learners for module in learner.modules()]
        found = [*self._objects, *(x for module in modules for x in vars(module).values())]
        self._moments = list({id(x): x for x in found if isinstance(x, Moments)}.values())
        self._shared = [_sums(moments) for moments in self._moments]

    def share_statistics(self) -> None:
        """Moments are merged. Buffers, such as BatchNorm's, are the leader's, as in torch's DDP."""
        for k, moments in enumerate(self._moments):
            self._shared[k] = self._merged(_sums(moments), self._shared[k])
            moments.load_state_dict({"sums": self._shared[k]})
        by_device: dict[torch.device, list[Tensor]] = {}
        for buffer in dict.fromkeys(x for learner in self._learners for x in learner.buffers()):
            by_device.setdefault(buffer.device, []).append(buffer)
        for buffers in by_device.values():
            flat = torch.cat([buffer.flatten().double() for buffer in buffers])
            self._group.copy_leaders(flat)
            parts = zip(buffers, flat.split([x.numel() for x in buffers]), strict=True)
            for buffer, values in () if self._group.is_leader else parts:
                buffer.copy_(values.view(buffer.shape))

    def _merged(self, own: np.ndarray, before: np.ndarray) -> np.ndarray:
        if not before[0].any():  # each has taken its sums about an origin of its own
            total, part = Moments(own.shape[1:]), Moments(own.shape[1:])
            for sums in self._group.gather("the first statistics", own):
                part.load_state_dict({"sums": sums})
                total.merge(part)
            return _sums(total)
        self._group.add_up(torch.from_numpy(new := own - before))
        if new[_ORIGIN].any():  # they were replaced, as by another policy's weights
            return self._group.taken_from(0, "replaced statistics", own)
        return before + new

    def require_alike(self, iteration: int) -> None:
        weights = dict.fromkeys(x for learner in self._learners for x in learner.parameters())
        size = sum(x.detach().double().square().sum() for x in weights)
        sizes = self._group.exchange("a check of the weights", float(size))
        # Processors of different kinds may round differently.
        if not np.allclose(sizes, sizes[0], rtol=1e-4, atol=0, equal_nan=True):
            raise WiringError(
                f"the learners' weights differ after iteration {iteration}, so something other "
                "than an optimiser's step changes them by one learner's own data or random "
                "numbers; take that from `self.peers.mean(…)`, or use one process"
            )


def _sums(moments: Moments) -> np.ndarray:
    return np.array(moments.state_dict()["sums"])
