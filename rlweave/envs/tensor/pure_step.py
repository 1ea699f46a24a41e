"""A `PureSimulator`'s step as a graph takes it. The manager checks what it gave afterwards."""

from typing import Any

from torch import Tensor

from rlweave.envs.tensor.simulator import Simulator
from rlweave.framework.devices import torch_dtype
from rlweave.framework.tree import Tree, leaf_at, unflatten


class PureStep:
    """It holds plain data and tensors in place of spaces, which a graph's guards cannot watch."""

    def __init__(self, simulator: Simulator, limits: list[list[Tensor]]) -> None:
        self._task, actions = simulator.given, simulator.actions
        self._action_places = actions.nest(list(range(len(limits))))  # type: ignore[arg-type]
        self._actions = [
            (leaf.path, low, high, torch_dtype(leaf.space.dtype))
            for leaf, (low, high) in zip(actions.leaves, limits, strict=True)
        ]
        leaves = simulator.observations.leaves
        self._observations = [(x.path, x.keys, torch_dtype(x.dtype)) for x in leaves]

    def __call__(self, carry: Tree, action: Tree, noise: Tensor) -> tuple[Tree, dict[str, Tree]]:
        legal = []
        for path, low, high, dtype in self._actions:
            given = leaf_at(action, path).to(low.dtype).clamp(low, high)
            is_rounded = given.is_floating_point() and not dtype.is_floating_point
            legal.append((given.round() if is_rounded else given).to(dtype))
        action = _filled(self._action_places, legal)
        task, age, results = self._task.pure_step(carry["task"], carry["age"], action, noise)
        obs, reward, terminated, truncated, info = results
        parts, last = self._observations, info["final_obs"]
        obs = unflatten([(path, leaf_at(obs, keys).to(dtype)) for path, keys, dtype in parts])
        row = {"next_obs": unflatten([(path, leaf_at(last, keys)) for path, keys, _ in parts])}
        row.update(reward=reward.float(), terminated=terminated, truncated=truncated)
        return {"obs": obs, "task": task, "age": age}, row


def _filled(places: Any, leaves: list[Tensor]) -> Any:
    if isinstance(places, dict):
        return {key: _filled(x, leaves) for key, x in places.items()}
    return tuple(_filled(x, leaves) for x in places) if type(places) is tuple else leaves[places]
