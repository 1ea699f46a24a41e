"""From a simulator's outcome to a transition: last observations, masks and what to check."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlweave.envs.manager import USUAL_MASK_KEY
from rlweave.envs.tensor.actions import Actions
from rlweave.envs.tensor.episode_log import Check, finite, holds
from rlweave.envs.tensor.info import entries, where_rows
from rlweave.envs.tensor.simulator import Outcome, Simulator
from rlweave.framework.errors import ConfigError

_STUCK = "leaves no legal action, but the episode goes on; allow one, or end the episode"


class View(NamedTuple):
    obs: list[Tensor]
    mask: Tensor | None


class TransitionBuilder:
    def __init__(self, simulator: Simulator, actions: Actions, mask_key: str | None) -> None:
        self._leaves, self._actions = simulator.observations.leaves, actions
        self._checks, self._asked_key = simulator.checks, mask_key
        self._key = mask_key if actions.choice_sizes else None
        self._mask_places = [k for k, x in enumerate(self._leaves) if x.keys[:1] == (self._key,)]

    def view(self, obs: list[Tensor], info: Mapping[str, Any]) -> View:
        if self._key is None:
            return View(obs, None)
        parts = [obs[k] for k in self._mask_places]
        parts = parts or [x for _, x in entries({"": info.get(self._key)})]
        return View(obs, self._actions.flat_mask(self._key, parts) if parts else None)

    def first_view(self, obs: list[Tensor], info: Mapping[str, Any]) -> View:
        view = self.view(obs, info)
        if view.mask is None and self._asked_key not in (None, USUAL_MASK_KEY):
            raise ConfigError(
                f"mask_key is {self._asked_key!r}, but no mask for discrete actions has that key, "
                "in the observation or in the info from reset; check its spelling"
            )
        return view

    def checks(self, field: str, view: View) -> list[Check]:
        pairs = zip(self._leaves, view.obs, strict=True)
        names = [(field + leaf.name.removeprefix("obs"), x) for leaf, x in pairs]
        checks = [finite(name, x) for name, x in names if x.is_floating_point()]
        if view.mask is not None and field == "obs":
            checks.append(holds(str(self._key), self._actions.has_legal(view.mask), _STUCK))
        return checks

    def advance(self, before: View, outcome: Outcome, ended: Tensor) -> tuple[View, View, Tensor]:
        """What the step reached, what the next one starts from, and which rows have a target.

        The first observation of the next episode never stands in for a last one. Without that,
        the step's own observation does: after a termination no target reads it, and a step that
        was only truncated is not valid.
        """
        current = self.view(outcome.obs, outcome.info)
        if (current.mask is None) != (before.mask is None):
            raise self._checks.wrong(
                str(self._key), "comes and goes; give it in reset and each step"
            )
        last, known = before, torch.zeros_like(ended)
        if outcome.last is not None:
            given = self.view(outcome.last, outcome.info.get("final_info") or {})
            if (given.mask is None) == (before.mask is None):
                last, known = given, ended
            if outcome.has_last is not None:
                known = known & outcome.has_last
                last = _chosen(known, last, before)
        reached = _chosen(ended, last, current)
        if reached.mask is not None:  # nothing is chosen in a final state
            is_stuck = ~self._actions.has_legal(reached.mask)
            reached = reached._replace(mask=reached.mask | is_stuck[:, None])
        return reached, current, outcome.terminated | known | ~ended


def _chosen(flags: Tensor, one: View, other: View) -> View:
    obs = [where_rows(flags, x, y) for x, y in zip(one.obs, other.obs, strict=True)]
    if one.mask is None or other.mask is None:
        return View(obs, None)
    return View(obs, where_rows(flags, one.mask, other.mask))
