"""The two spaces in a Minari dataset's metadata."""

import json
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Dict, Discrete, Space, Tuple

from rlweave.framework.errors import ConfigError, import_extra

_SPACES = "observation_space", "action_space"


def _serialization() -> Any:
    return import_extra("minari.serialization", "minari", "a dataset")


def stated_spaces(*spaces: Space) -> dict[str, str]:
    """The metadata from which `read_spaces` gives them back exactly."""
    return {name: json.dumps(_stored_space(x)) for name, x in zip(_SPACES, spaces, strict=True)}


def read_spaces(metadata: dict[str, Any]) -> tuple[Space, Space]:
    """Where they are not stated, those of the registered environment: a dataset is only data."""
    found = {name: _space(json.loads(metadata[name])) for name in _SPACES if name in metadata}
    if len(found) < len(_SPACES):
        name = json.loads(metadata["env_spec"])["id"]
        if name not in gym.registry:
            raise ConfigError(
                f"it does not state its spaces, and its environment {name!r} is not registered; "
                "import the package that provides it"
            )
        with gym.make(gym.registry[name]) as env:
            found = {name: getattr(env, name) for name in _SPACES} | found
    return found[_SPACES[0]], found[_SPACES[1]]


def _space(stored: dict[str, Any]) -> Space:
    """Minari's own reader sorts a Dict's keys, and forgets a Discrete's dtype."""
    if stored["type"] == "Dict":
        return Dict([(key, _space(child)) for key, child in stored["subspaces"].items()])
    if stored["type"] == "Tuple":
        return Tuple(map(_space, stored["subspaces"]))
    if stored["type"] == "Discrete":
        return Discrete(stored["n"], start=stored["start"], dtype=stored.get("dtype", "int64"))
    return _serialization().deserialize_space(stored)


def _stored_space(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {k: _stored_space(x) for k, x in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [*map(_stored_space, space)]}
    stored = _serialization().serialize_space(space, to_string=False)
    return stored | {"dtype": str(space.dtype)}
