"""Gathers a run's state from its context and from the objects that its middleware use."""

import copy
from collections.abc import Iterable, Mapping
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlweave.framework.context import Context, kept_fields
from rlweave.framework.declare import Middleware, walk
from rlweave.framework.errors import StateError


class Record(SimpleNamespace):
    """A few named values that outlive an iteration. Name it in `uses` and it is saved."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_same_names("values", state, vars(self))
        vars(self).update(copy.deepcopy(state))


def used_objects(steps: Iterable[Middleware]) -> dict[str, Any]:
    """Each used object once, under its first name. A second "buffer" is "buffer#2"."""
    found: dict[str, Any] = {}
    for step in walk(steps):
        for name, used in step.uses.items():
            if not any(used is other for other in found.values()):
                number = 1 + sum(key.partition("#")[0] == name for key in found)
                found[name if number == 1 else f"{name}#{number}"] = used
    return found


def gather(ctx: Context, objects: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: getattr(ctx, name) for name in kept_fields(type(ctx))}
    return {
        "context": {k: v.state_dict() if _is_stateful(v) else v for k, v in kept.items()},
        "objects": {k: v.state_dict() for k, v in stateful_among(objects).items()},
    }


def restore(ctx: Context, objects: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not {"context", "objects"} <= state.keys():
        raise StateError("this is not a task's state; pass what task.state_dict() returned")
    stateful = stateful_among(objects)
    for name, used in stateful.items():  # before anything changes
        if name in state["objects"] and hasattr(type(used), "check_state_dict"):
            used.check_state_dict(state["objects"][name])
    require_same_names("context fields", state["context"], kept_fields(type(ctx)))
    require_same_names("objects", state["objects"], stateful)
    for name, used in stateful.items():
        _load(name, used, state["objects"][name])
    for name, value in state["context"].items():
        if _is_stateful(getattr(ctx, name)):
            _load(name, getattr(ctx, name), value)
        else:
            setattr(ctx, name, copy.deepcopy(value))


def require_same_names(what: str, saved: Iterable[str], present: Iterable[str]) -> None:
    only = {"the saved state": set(saved) - set(present), "this one": set(present) - set(saved)}
    differences = [f"only {side} has {', '.join(sorted(n))}" for side, n in only.items() if n]
    if differences:
        raise StateError(
            f"the saved run has different {what} from this one: {'; '.join(differences)}. "
            "Build the pipeline as it was when it was saved"
        )


def _load(name: str, target: Any, state: Any) -> None:
    try:
        target.load_state_dict(state)
    except (StateError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise StateError(f"the saved state of {name!r} does not fit: {error}") from error


def _is_stateful(value: Any) -> bool:
    # Asked of the object, which may pass it on to another. But a Batch answers for its leaves.
    return not type(value).__module__.startswith("treetensor") and hasattr(value, "state_dict")


class _SavedGenerator:
    """Gives one of NumPy's, torch's or Python's random generators a `state_dict`."""

    def __init__(self, rng: Any) -> None:
        self._rng = rng

    def state_dict(self) -> Any:
        if isinstance(self._rng, np.random.Generator):
            return self._rng.bit_generator.state
        return self._rng.getstate() if isinstance(self._rng, Random) else self._rng.get_state()

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._rng, np.random.Generator):
            self._rng.bit_generator.state = state
        else:
            (self._rng.setstate if isinstance(self._rng, Random) else self._rng.set_state)(state)


def stateful_among(objects: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, used in objects.items():
        kind = type(used)
        is_torchs = kind.__module__.startswith("torch") and kind.__name__ == "Generator"
        if is_torchs or isinstance(used, np.random.Generator | np.random.RandomState | Random):
            found[name] = _SavedGenerator(used)
        elif _is_stateful(used):
            found[name] = used
    return found
