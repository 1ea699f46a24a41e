"""Checks on the actions that go into environments, and the observations and masks that come out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlweave.envs.gym.backend import Backend, Leaves, View
from rlweave.envs.spaces import Leaf
from rlweave.envs.values import is_finite
from rlweave.framework.errors import EnvError, NonFiniteError
from rlweave.framework.tree import Tree


def _legal_for_all(leaf: Leaf) -> frozenset[int]:
    """Some values that each element of a discrete leaf may take: a quick test for usual actions."""
    first, sizes = leaf.choices()
    return frozenset(range(first.max(), (first + sizes).min())[:4096])


@dataclass(slots=True)
class Position:
    """How far the environments have got."""

    episode_step: np.ndarray
    steps_taken: int = 0

    def of(self, index: int) -> str:
        return (
            f"environment {index} at step {self.episode_step[index]} of its episode "
            f"(env_step {self.steps_taken})"
        )


class Checks:
    def __init__(self, backend: Backend, mask_key: str | None, position: Position) -> None:
        self._observations, self._actions = backend.observations, backend.actions
        self._rows, self._where = backend.num_envs, position.of
        self._mask_in_obs = bool(self._actions.choice_sizes.size) and any(
            leaf.keys[:1] == (mask_key,) for leaf in self._observations.leaves
        )
        self._mask_key = mask_key
        self._choice_starts = np.cumsum(self._actions.choice_sizes) - self._actions.choice_sizes
        self._always_legal = [None if x.is_box else _legal_for_all(x) for x in self._actions.leaves]
        self._floats = [k for k, x in enumerate(self._observations.leaves) if x.dtype.kind == "f"]

    def action(self, action: Tree) -> Leaves:
        try:
            leaves = self._actions.from_tree(action)
        except (LookupError, TypeError) as error:
            paths = ", ".join(".".join(leaf.path) for leaf in self._actions.leaves)
            raise EnvError(
                f"an action for {self._actions.space} needs the fields {paths}"
            ) from error
        for k, leaf in enumerate(self._actions.leaves):
            given = leaves[k]
            array = leaves[k] = np.asarray(given, leaf.dtype)
            if array.shape != (self._rows, *leaf.shape):
                raise EnvError(
                    f"{leaf.name} has shape {array.shape}; {self._rows} environments with "
                    f"{leaf.space} need {(self._rows, *leaf.shape)}"
                )
            if (always_legal := self._always_legal[k]) is None:
                if not is_finite(array):
                    fix = "the policy has diverged; lower its learning rate"
                    raise self.not_finite(leaf.name, array, fix)
                leaves[k] = self._actions.legal(k, array)
            elif array is not given or not always_legal.issuperset(array.ravel().tolist()):
                self._require_choices(leaf, np.asarray(given))
        return leaves

    def _require_choices(self, leaf: Leaf, given: np.ndarray) -> None:
        first, sizes = (x.reshape(leaf.shape) for x in leaf.choices())
        if (is_wrong := (given < first) | (given >= first + sizes) | (given % 1 != 0)).any():
            place = tuple(np.argwhere(is_wrong)[0])
            raise EnvError(
                f"{leaf.name} of {self._where(place[0])} is {given[place]}, which is not in "
                f"{leaf.space}; correct the policy or the middleware that set it"
            )

    def view(self, view: View, field: str, ended: np.ndarray | None) -> View:
        """Refuse non-finite observations, and settle the action mask."""
        for k in self._floats:
            if not is_finite(view.obs[k]):
                inner = self._observations.leaves[k].name.removeprefix("obs")
                raise self.not_finite(field + inner, view.obs[k])
        mask = view.mask
        if self._mask_in_obs:
            parts = self._observations.nest(view.obs)[self._mask_key]
            mask = self._actions.flat_mask(parts, (self._rows,))
        if mask is None:
            return view
        stuck: Any = ~np.logical_or.reduceat(mask, self._choice_starts, axis=1).all(axis=1)
        live = stuck if ended is None else stuck & ~ended
        if live.any():
            raise EnvError(
                f"{self._mask_key} of {self._where(int(live.argmax()))} leaves no legal action, "
                "but the episode goes on; allow at least one action, or end the episode"
            )
        return View(view.obs, mask | stuck[:, None])  # nothing is chosen in a final state

    def not_finite(
        self, field: str, array: np.ndarray, fix: str = "correct the environment"
    ) -> NonFiniteError:
        place = tuple(np.argwhere(~np.isfinite(array))[0])
        where = self._where(place[0])
        return NonFiniteError(f"{field} of {where} is {array[place]} in float32; {fix}")
