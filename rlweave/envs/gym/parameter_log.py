"""Sets an environment's attributes while its episodes go on, in a way that a resume can repeat."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rlweave.envs.gym.backend import ActionLog, Leaves
from rlweave.envs.layers import layers
from rlweave.envs.parameters import changed, checked_parameters
from rlweave.framework.errors import ConfigError, suggest


class ParameterLog:
    """The parameters of one environment or vector, and the steps at which they changed.

    A replay of an `ActionLog` has to meet each change at the step at which it was made.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._current: dict[str, Any] = {}
        self._originals: dict[str, list[Any]] = {}  # what the environment had by itself
        self.clear()

    def clear(self) -> None:
        """Call it at each seeded reset."""
        self._at_reset = self._current
        self._changes: dict[int, dict[str, Any]] = {}

    def set(self, values: dict[str, Any], log: ActionLog) -> None:
        """These become all of its parameters. Any others get their first values back."""
        self._apply(values)
        if log.overflow():
            self.clear()  # nothing will be replayed
        else:
            self._changes[log.steps] = values

    def _apply(self, values: dict[str, Any]) -> None:
        # First, so that nothing changes if one name is wrong.
        self._originals |= {k: _read(self._env, k) for k in values if k not in self._originals}
        for name in [name for name in self._current if name not in values]:
            _write(self._env, name, self._originals[name])
        for name, value in changed(self._current, values).items():
            _write(self._env, name, [value] * len(self._originals[name]))
        self._current = values

    def save(self) -> dict[str, Any]:
        """Entries for the environment's saved state: none, unless it was given parameters."""
        if not (self._at_reset or self._changes):
            return {}
        return {"parameters": {"at_reset": self._at_reset, "changes": [*self._changes.items()]}}

    def rewind(self, saved: Mapping[str, Any]) -> None:
        """Go back to what the saved reset saw. Repeat that reset, then `replay` and `catch_up`."""
        self._apply(checked_parameters(saved.get("parameters", {}).get("at_reset", {})))

    def replay(self, saved: Mapping[str, Any], log: ActionLog) -> Iterator[Leaves]:
        """The log's actions, with each change made before the step that first saw it."""
        changes = _saved_changes(saved)
        for step, action in enumerate(log.replay()):
            if step in changes:
                self._apply(changes[step])
            yield action

    def catch_up(self, saved: Mapping[str, Any]) -> None:
        """Go to the saved moment, however far the replay came."""
        self._changes = _saved_changes(saved)
        if self._changes:
            self._apply(self._changes[max(self._changes)])


def _saved_changes(saved: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    changes = saved.get("parameters", {}).get("changes", ())
    return {step: checked_parameters(values) for step, values in changes}


def _owner(env: Any, name: str) -> Any:
    """The outermost layer that has it. `None` if it is for a vector's single environments."""
    base = env.unwrapped
    holds_singles = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    if holds_singles and all(base.call("has_wrapper_attr", name)):
        return None
    own = [*base.inner_layers()] if hasattr(type(base), "inner_layers") else [*layers(env)]
    for layer in own:
        if hasattr(layer, name):
            return layer
    stack = [*layers(base.envs[0])] if isinstance(base, SyncVectorEnv) else own
    known = {k for layer in stack for k, x in vars(layer).items() if isinstance(x, int | float)}
    names = sorted(k for k in known if not k.startswith("_"))
    advice = suggest(name, names) if names else "give it an attribute of that name"
    raise ConfigError(f"neither it nor its wrappers have the parameter {name!r}; {advice}")


def _read(env: Any, name: str) -> list[Any]:
    if (owner := _owner(env, name)) is None:
        values = [*env.unwrapped.call("get_wrapper_attr", name)]
    else:
        values = [getattr(owner, name)]
    if any(map(callable, values)):
        raise ConfigError(
            f"{name} is a method, not a parameter; give the environment a property that calls it"
        )
    return deepcopy(values)


def _write(env: Any, name: str, values: list[Any]) -> None:
    if (owner := _owner(env, name)) is None:
        env.unwrapped.set_attr(name, [deepcopy(value) for value in values])
    else:
        setattr(owner, name, deepcopy(values[0]))
