"""Samples runs of consecutive steps from anything that knows which step follows which."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlweave.framework.devices import to_device_of
from rlweave.framework.tree import Tree, map_leaves

# From slots to those of their neighbours in their episodes. A slot that has none gives itself.
Link = Callable[[Any], Any]


class Window(NamedTuple):
    """The steps of a sequence that are learned from, and those before them that only warm up."""

    length: int
    burn_in: int = 0

    def span(self, n_step: int) -> int:
        return self.burn_in + self.length + n_step - 1


def walk(slots: Any, link: Link, count: int) -> tuple[Any, Any]:
    """Paths [batch, count] from `slots`, which stay on their last slot, and their true lengths."""
    path = [slots]
    for _ in range(count - 1):
        path.append(link(path[-1]))
    paths: Any = torch.stack(path, 1) if isinstance(slots, Tensor) else np.stack(path, 1)
    return paths, 1 + (paths[:, 1:] != paths[:, :-1]).sum(1)


def sequences_around(
    anchors: Any,
    links: tuple[Link, Link],
    read: Callable[[Any], dict[str, Tree]],
    window: Window,
    n_step: int,
    rng: np.random.Generator,
) -> dict[str, Tree]:
    """Fields [batch, time] around the sampled `anchors`. `links` go backwards and forwards.

    A window lies at a random offset around its anchor, and is cut off where the links end. Then
    `learned` repeats its steps to make up the number. Together these give every transition the
    same expected weight, at an episode's ends too, with no padding for a loss to leave out.
    """

    def counted(count: int) -> Any:
        return to_device_of(np.arange(count), anchors)

    length, span = window.length, window.span(n_step)
    offset = to_device_of(rng.integers(length, size=len(anchors)), anchors)
    earlier, reach = walk(anchors, links[0], length + window.burn_in)
    lead = (reach - 1).clip(max=offset + window.burn_in)  # the steps before the anchor
    burnt = (lead - offset).clip(min=0)
    slots, real = walk(earlier[counted(len(anchors)), lead], links[1], span)
    size = real.clip(max=lead + length - offset) - burnt
    learned = burnt[:, None] + ((lead - burnt)[:, None] + counted(length)) % size[:, None]
    batch = map_leaves(lambda x: x.reshape(*slots.shape, *x.shape[1:]), read(slots.reshape(-1)))
    batch |= {"valid": counted(span) < real[:, None], "learned": learned}
    if n_step > 1:  # the steps of each target, and -1 beyond the last
        ahead = learned[:, :, None] + counted(n_step)
        batch["ahead"] = (ahead + 1) * (ahead < real[:, None, None]) - 1
    return batch
