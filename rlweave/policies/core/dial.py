"""Numbers that change between updates."""

import math

import torch

from rlweave.policies.watch import untraced


class Dial:
    """An update reads its `tensor`, so that a new value causes no recompiling."""

    def __init__(self, value: float, device: torch.device) -> None:
        self.number, self.tensor = value, torch.tensor(float(value), device=device)

    def set(self, value: float | torch.Tensor) -> None:
        if isinstance(value, torch.Tensor):
            self.number = math.nan  # not known, without waiting for its device
            self.tensor.copy_(value.detach())
        elif value != self.number:
            self.number = value
            self.tensor.fill_(value)

    @untraced
    def may_be_nonzero(self) -> bool:
        """False if a term with this weight can be skipped. A compiled graph must keep it."""
        return torch.compiler.is_compiling() or self.number != 0
