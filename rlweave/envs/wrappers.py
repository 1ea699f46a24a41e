"""Bundled wrappers, and wrappers given as text."""

import ast
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlweave.envs.keywords import plain_arguments, plain_keywords
from rlweave.envs.spaces import PrivilegedDict
from rlweave.framework.errors import ConfigError, suggest


class SelectObservation(gym.ObservationWrapper):
    """Keeps only these `indices` of a Box observation. [0, 2] hides CartPole's velocities."""

    def __init__(self, env: gym.Env, indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._indices = list(indices)
        self.observation_space = gym.spaces.Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype
        )

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._indices]


class PrivilegedObservation(gym.ObservationWrapper):
    """Shows an actor only these `indices` of a Box, as `policy`. All of it is under `privileged`.

    That is for a critic, or for the teacher in `distill`.
    """

    def __init__(self, env: gym.Env, indices: Sequence[int]) -> None:
        super().__init__(env)
        self._shown = shown = SelectObservation(env, indices)
        space = PrivilegedDict(policy=shown.observation_space, privileged=env.observation_space)
        space.actor_keys, space.critic_keys = ("policy",), ("policy", "privileged")
        self.observation_space = space

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"policy": self._shown.observation(observation), "privileged": observation}


class AlwaysBootstrap(gym.Wrapper):
    """Turns terminations into truncations, which is how ManiSkill's own trainers read its flags."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, False, bool(terminated or truncated), info


def parse_wrapper(text: str, *, vector: bool = False, as_is: bool = False) -> Callable[[Any], Any]:
    """Read `Name`, `Name(size=4)` or `module:Name(…)`. Arguments are literals, never code.

    A bare name is one of `gymnasium.wrappers`, or of `gymnasium.wrappers.vector`.
    """
    name, bracket, rest = (part.strip() for part in text.partition("("))
    try:
        call: Any = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError
        args = [ast.literal_eval(arg) for arg in call.args]
        kwargs: Any = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError):
        raise ConfigError(
            f"cannot read the wrapper {text!r}; write it like FrameStackObservation(stack_size=4), "
            "with Python literals as arguments"
        ) from None
    stock = gym.wrappers.vector if vector else gym.wrappers
    if name in gym.wrappers.__all__ and name not in stock.__all__:
        raise ConfigError(f"gymnasium.wrappers.vector has no {name}; use vector='separate'")
    if name in ("SelectObservation", "PrivilegedObservation"):
        raise ConfigError(f"{name} is rlweave's own; write rlweave.envs:{text}")
    if name.isidentifier() and name not in stock.__all__:
        raise ConfigError(
            f"{stock.__name__} has no {name} (write your own as module:Name); "
            f"{suggest(name, stock.__all__)}"
        )
    try:
        wrapper = getattr(stock, name) if name.isidentifier() else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SystemExit) as error:
        raise ConfigError(f"cannot import the wrapper {name!r}: {error}") from error
    if not as_is:
        args, kwargs = plain_arguments(wrapper, args), plain_keywords(wrapper, kwargs)
    return functools.partial(_wrap, wrapper, args, kwargs)


def _wrap(wrapper: Any, args: list[Any], kwargs: dict[str, Any], env: Any) -> Any:
    is_gymnasiums = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
    if (
        is_gymnasiums
        and hasattr(type(env), "observation_space")
        and callable(env.observation_space)
    ):
        raise ConfigError(
            f"{wrapper.__name__} is for Gymnasium's environments, and this one is PettingZoo's; "
            "give a wrapper of that kind as module:Name"
        )
    return wrapper(env, *args, **kwargs)
