"""Observations together with what came before them, and the encoder that reads those."""

from typing import Any

import torch
from torch import Tensor, nn

from rlweave.framework.tree import Tree
from rlweave.policies.nn.cells import unrolled


class History:
    """What a policy with a memory has in place of `obs`. `prepare` and its networks take it.

    Attributes:
        obs: Rows of observations: one step of each episode, or all steps of some sequences.
        last: For each row, the action and the reward that came before it, if they are shown.
        state: The acting memory's state before each episode's first row; `None` for zeros.
        times: Of sequences, the steps [batch, count] that it stands for, in the order of a batch.
        found: For a single step, the acting memory adds its next state to this list.
    """

    def __init__(
        self,
        obs: Tree,
        last: Tensor | None,
        state: Tensor | None,
        times: Tensor | None = None,
        found: list[Tensor] | None = None,
    ) -> None:
        self.obs, self.last, self.state, self.times, self.found = obs, last, state, times, found

    def recalled(self, cell: Any, features: Tensor, *, acts: bool = True) -> Tensor:
        """The features of its rows, each beside the memory's output for it."""
        x = features if self.last is None else torch.cat([features, self.last], 1)
        episodes = x.shape[0] if self.times is None else self.times.shape[0]
        state = self.state if acts else None
        state = x.new_zeros(episodes, cell.state_size) if state is None else state
        if self.times is None:
            output, state = cell(x, state)
            if acts and self.found is not None:
                self.found.append(state)
            return torch.cat([features, output], 1)
        output = unrolled(cell, x.unflatten(0, (episodes, -1)), state).flatten(0, 1)
        return self.chosen(torch.cat([features, output], 1))

    def chosen(self, rows: Tensor) -> Tensor:
        """Of a value for each of its rows, those that it stands for."""
        if self.times is None:
            return rows
        episodes = self.times.shape[0]
        firsts = torch.arange(episodes, device=rows.device) * (rows.shape[0] // episodes)
        return rows.index_select(0, (firsts[:, None] + self.times).flatten())


class Recurrent(nn.Module):
    """An encoder with a memory. Plain observations count as the first steps of their episodes.

    Only the one that `acts` has its states stored. Any other begins each sequence from zeros.
    """

    def __init__(self, encoder: nn.Module, cell: nn.Module, last_size: int, *, acts: bool) -> None:
        super().__init__()
        self.encoder, self.cell, self.last_size, self.acts = encoder, cell, last_size, acts

    def forward(self, prepared: Any) -> Tensor:
        if isinstance(prepared, History):
            return prepared.recalled(self.cell, self.encoder(prepared.obs), acts=self.acts)
        features = self.encoder(prepared)
        last = features.new_zeros(features.shape[0], self.last_size)
        return History(prepared, last, None).recalled(self.cell, features)
