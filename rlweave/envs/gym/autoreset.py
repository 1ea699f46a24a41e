"""How a vector environment ends its episodes, and the signs that it does so in another way."""

import functools
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
)

from rlweave.envs.gym.backend import Leaves
from rlweave.envs.layers import layers
from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError, RlweaveWarning

_SUSPECT_ENDS = 3
_DECLARE = (
    "set its metadata['autoreset_mode'] to 'NextStep' (the step after an episode's end resets), "
    "'SameStep' (the last step resets, and gives info['final_obs']) or 'Disabled'"
)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: some Gymnasium versions share one metadata dict between
    # vector environments in different modes.
    base = env.unwrapped
    declared = getattr(base, "autoreset_mode", env.metadata.get("autoreset_mode"))
    try:
        mode = AutoresetMode(declared)
    except ValueError:
        name = type(base).__name__
        raise ConfigError(f"{name}'s autoreset mode is {declared!r}; {_DECLARE}") from None
    if (
        mode == AutoresetMode.NEXT_STEP
        and isinstance(base, AsyncVectorEnv)
        and not base.shared_memory
    ):
        raise ConfigError(
            "without shared_memory, AsyncVectorEnv keeps an autoreset that is due across reset, "
            "and spoils the next episode; turn it on, or use another autoreset mode"
        )
    return mode


def not_next_step(sign: str) -> ConfigError:
    return ConfigError(f"its autoreset mode is 'NextStep', but {sign}; {_DECLARE}")


def keep_final_obs(env: VectorEnv) -> None:
    """In same-step mode, see that each episode's last observation arrives as it should."""
    *wrappers, base = layers(env)
    for layer in wrappers:
        # Gymnasium refuses this too, but only if the metadata names the mode correctly.
        if type(layer).step is VectorObservationWrapper.step:
            raise ConfigError(
                f"{type(layer).__name__} would not transform an episode's last observation in "
                "same-step mode; wrap each environment instead, or use another autoreset mode"
            )
    for single in base.envs if isinstance(base, SyncVectorEnv) else ():
        # Not a wrapper, so that `envs` still holds what the user put there.
        vars(single)["step"] = functools.partial(_step_and_copy_last, single.step)


def _step_and_copy_last(step: Any, action: Any) -> Any:
    """Gymnasium does not copy what the last step gave before `reset`, which may overwrite it."""
    obs, reward, terminated, truncated, info = step(action)
    return deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


class OverwriteWatch:
    """Warns when last observations always jump to the next episode's first.

    If an environment in another process reuses its array, the true one is gone before it is sent,
    and only this pattern shows it.
    """

    def __init__(self, observations: Codec) -> None:
        self._names = [leaf.name for leaf in observations.leaves]
        self._jumps = dict.fromkeys(range(len(self._names)), 0)  # of the leaves still in doubt

    def see(self, row: int, before: Leaves, last: Leaves, first: Leaves) -> None:
        for k in list(self._jumps):
            if not np.array_equal(last[k][row], first[k][row]):
                del self._jumps[k]
                continue
            self._jumps[k] += not np.array_equal(before[k][row], last[k][row])
            if self._jumps[k] == _SUSPECT_ENDS:
                self._jumps.clear()
                warnings.warn(
                    f"each episode's last {self._names[k]} equals the next one's first. If reset "
                    "overwrites the array that step returned, same-step mode loses the last "
                    "observation; return copies, or use another autoreset mode",
                    RlweaveWarning,
                    stacklevel=2,
                )
                return
