"""Migrates a learner's state from format 1. That needs the learner, so it happens as it loads."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rlweave.envs.spaces import Leaf, space_from_data
from rlweave.framework.errors import StateError
from rlweave.policies.core.extra_state import flattened
from rlweave.policies.core.meaning import as_entries, basic_facts, reading_facts
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.torch_optimizers import kind_of, parameters_of
from rlweave.policies.nn.readings import Reading


def readings_then(learner: Any) -> dict[str, str]:
    """It stored no facts. It read every image-like leaf as a picture, and all else as values."""
    leaves = learner.prepare.leaves
    return reading_facts(leaves, [*map(_reading, leaves)])


def _reading(leaf: Leaf) -> Reading:
    if not leaf.is_image:
        return Reading()
    a, b, c = (1, *leaf.shape)[-3:]
    return Reading("picture", channels_last=b != c and (a == b or c < a))


def file_facts(blueprint: Mapping[str, Any], learner: Any, prefix: str = "") -> dict[str, Tensor]:
    """Those that follow from the options and the spaces, which a policy's file did hold."""
    names = [name for name in learner.options.meaningful if name in blueprint["options"]]
    spaces = (space_from_data(blueprint[key]) for key in ("observation_space", "action_space"))
    facts = basic_facts({name: blueprint["options"][name] for name in names}, *spaces)
    entries = as_entries(facts | readings_then(learner), prefix)
    if "inner" in blueprint and hasattr(learner, "inner"):
        entries |= file_facts(blueprint["inner"], learner.inner, f"{prefix}inner.")
    return entries


def upgrade_optimizer(state: dict[str, Tensor], name: str, optimizer: Optimizer) -> None:
    """It had Adam's or RAdam's moments as `mean_K` and `square_K`, for what was not frozen."""
    step, moments = state.get(f"{name}.step"), {}
    weights = parameters_of(optimizer)
    places = [place for place, weight in enumerate(weights) if weight.requires_grad]
    for k, place in enumerate(places):
        mean, square = (state.pop(f"{name}.{x}_{k}", None) for x in ("mean", "square"))
        if step and mean is not None:
            moments[place] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    if moments:
        if kind_of(optimizer._inner).__name__ not in ("Adam", "RAdam"):
            raise StateError(f"{name} was Adam or RAdam; build it with the same optimizer")
        state.update(flattened(name, {"kind": None, "state": {"state": moments}}))
