"""Batch norm, dropout and bfloat16 are for updates, never for acting."""

from collections.abc import Sequence

from torch import nn

from rlweave.policies.core.optimizer import Target
from rlweave.policies.nn.perceptrons import ReducedLinear


class UpdateMode:
    """Switches these modules on for the length of a `with` block. Targets never train.

    Without `trains`, only the precision is switched: no stock module reads its training flag.
    """

    def __init__(self, modules: Sequence[nn.Module], *, trains: bool) -> None:
        frozen = {m for target in modules if isinstance(target, Target) for m in target.modules()}
        self._trained = [module for module in modules if trains and module not in frozen]
        self._reduced = [module for module in modules if isinstance(module, ReducedLinear)]

    def __enter__(self) -> None:
        self._switch(True)

    def __exit__(self, *exception: object) -> None:
        self._switch(False)

    def _switch(self, on: bool) -> None:
        # Not by `Module.train` or `setattr`, which take longer than a small update's forward pass.
        for module in self._trained:
            vars(module)["training"] = on
        for module in self._reduced:
            vars(module)["is_reduced"] = on
