"""A policy's weights: the part of its state that snapshots hold and that policies exchange."""

from torch import Tensor, nn

from rlweave.framework.errors import StateError
from rlweave.policies.core.acting import SavedProgress
from rlweave.policies.core.optimizer import Optimizer

EXTRA_LOSSES = ("extra_loss", "extra_critic_loss")


def weights_of(policy: nn.Module) -> dict[str, Tensor]:
    modules = policy.named_modules(remove_duplicate=False)
    left_out = tuple(f"{name}." for name, m in modules if isinstance(m, Optimizer | SavedProgress))
    return {key: x for key, x in policy.state_dict().items() if not key.startswith(left_out)}


def require_fitting_weights(given: dict[str, Tensor], own: dict[str, Tensor]) -> None:
    for key in sorted(own.keys() | given.keys()):
        shapes = [list(side[key].shape) if key in side else "absent" for side in (given, own)]
        if shapes[0] != shapes[1] and not (is_extra(key) and "absent" in shapes):
            raise StateError(
                f"{key} is {shapes[0]} in the weights and {shapes[1]} in this policy; "
                "build it with the same spaces, options and networks"
            )


def is_extra(name: str) -> bool:
    """Whether this module or weight belongs to an extra loss, which acting does not need."""
    return name.replace("inner.", "").partition(".")[0] in EXTRA_LOSSES
