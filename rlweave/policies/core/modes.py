"""Dropout, batch statistics and bfloat16 are for updates, never for acting."""

from collections.abc import Sequence

from torch import nn

from rlweave.policies.nn.networks import ReducedConv2d, ReducedLinear


def frozen_among(modules: Sequence[nn.Module]) -> set[nn.Module]:
    """Each module whose parameters are all frozen, with everything inside it."""
    frozen: set[nn.Module] = set()
    for module in modules:
        if module not in frozen and {p.requires_grad for p in module.parameters()} == {False}:
            frozen.update(module.modules())
    return frozen


class UpdateMode:
    """Switches the `training` modules to training mode, and the `reduced` layers to bfloat16."""

    def __init__(self, training: Sequence[nn.Module], reduced: Sequence[nn.Module]) -> None:
        # A class with a `train` of its own, as to freeze batch norms, decides for its parts.
        self._deciding = [
            m for m in training if type(m).train is not nn.Module.train or "training" not in vars(m)
        ]
        inside, wanted = {m for x in self._deciding for m in x.modules()}, set(training)
        self._held_back = [module for module in inside if module not in wanted]
        self._flagged = [(m, "training") for m in training if m not in inside]
        kinds = ReducedLinear, ReducedConv2d
        self._flagged += [(m, "is_reduced") for m in reduced if isinstance(m, kinds)]
        self.has_batch_statistics = any(hasattr(m, "track_running_stats") for m in training)

    def switch(self, on: bool) -> None:
        # `Module.train` and `setattr` take longer than a small update's forward pass.
        for module, flag in self._flagged:
            module.__dict__[flag] = on
        for module in reversed(self._deciding):
            module.train(on)
        for module in self._held_back:
            module.training = False
