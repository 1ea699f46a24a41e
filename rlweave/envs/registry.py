"""From an id to its Gymnasium spec, with whatever must be imported to find it."""

import difflib
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.user_code import import_target, is_target

# The module, and the extra that brings it, behind each family of environments.
_EXTRAS = (
    ("gymnasium.envs.mujoco", "mujoco", "mujoco"),
    ("gymnasium.envs.box2d", "Box2D", "box2d"),
    ("ale_py", "cv2", "atari"),
)


def find_class(name: str) -> Any:
    """The class or function at `module:Name`; `None` if that is an id, which comes first."""
    module, _, own = name.partition(":")
    if not is_target(name):
        return None
    with suppress(ImportError, SystemExit):  # `find_spec` says why
        import_module(module)
        if own not in gym.registry and hasattr(sys.modules[module], own.partition(".")[0]):
            return import_target(name)
    return None


def find_spec(name: str) -> EnvSpec:
    """The spec of `Id` or `module:Id`."""
    module, _, env_id = name.rpartition(":")
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import_extra("ale_py", "atari", env_id)
    if module:
        try:
            import_module(module)
        except (ImportError, TypeError, SystemExit) as error:
            raise ConfigError(f"cannot import {module!r} for {name!r}: {error!r}") from error
    if (spec := _registered(env_id)) is None:
        if re.fullmatch(r"\w+(\.\w+)+_v\d+", env_id):
            raise ConfigError(
                f"{env_id!r} is no Gymnasium id; for PettingZoo, write pettingzoo/{env_id}"
            )
        near = difflib.get_close_matches(env_id, gym.registry, n=1)
        raise ConfigError(
            f"unknown environment {env_id!r}; "
            + (f"did you mean {near[0]!r}? If not, " if near else "")
            + "name the module or package that registers it, as module:Id, or give module:Class"
        )
    for family, needed, extra in _EXTRAS:
        if str(spec.entry_point).startswith(family):
            import_extra(needed, extra, env_id)
    return spec


def is_atari(name: str) -> bool:
    """Whether this id, in any spelling, is one of ALE's games. It imports no user's module."""
    env_id = name.rpartition(":")[2]
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        return True
    spec = _registered(env_id)
    return spec is not None and is_atari_spec(spec)


def is_atari_spec(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py")


def preset_id(name: str) -> str:
    """The id to match presets against: without its module, and under ALE/ if it is Atari."""
    env_id = name.rpartition(":")[2]
    return f"ALE/{env_id.removeprefix('ALE/')}" if is_atari(env_id) else env_id


def _registered(env_id: str) -> EnvSpec | None:
    if env_id not in gym.registry and re.fullmatch(r"\w+-v[045]", env_id):
        with suppress(ImportError):
            import_module("ale_py")  # it registers Pong-v0 and Pong-v4
    # EnvPool calls ALE/Pong-v5 Pong-v5, and ALE/TicTacToe3D-v5 TicTacToe3d-v5.
    games = (spec for name, spec in gym.registry.items() if name.lower() == f"ale/{env_id.lower()}")
    return gym.registry.get(env_id) or next(games, None)
