"""Puts environments that draw from the global generators of Python, NumPy or torch under a seed."""

import pickle
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlweave.framework.errors import RlweaveWarning

_TRIAL_ENVS, _TRIAL_STEPS, _PERIOD = 4, 256, 64


class GlobalRandom:
    """Gives each environment streams of its own, in place of the global ones, if it needs them.

    Swapping them in takes longer than a small environment's step. So it is done for a trial, and
    after that only if something has drawn. Otherwise the global state is watched.
    """

    def __init__(self, count: int, *, with_torch: bool = True) -> None:
        self._torchs = "torch" if with_torch else ""  # by name, since it may never be loaded
        self.is_on, self.has_drawn = True, False
        self._seeds = [0] * count
        self._streams: dict[int, dict[str, Any]] = {}
        self._steps, self._is_shared = 0, False
        self._first: Any = None

    def seed(self, index: int, seed: int) -> None:
        self._seeds[index] = seed
        self._streams.pop(index, None)

    def call(self, index: int, function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
        """Call a method of one environment, on its own streams."""
        if not self.has_drawn and index >= _TRIAL_ENVS:
            return function(*inputs, **named)
        outside = _swap(self._streams_of(index))
        before = self.has_drawn or self._state()
        try:
            return function(*inputs, **named)
        finally:
            if not self.has_drawn and self._state() != before:
                self.is_on = self.has_drawn = True
            self._streams[index] = _swap(outside)

    def watch(self, step: Callable[..., Any], *inputs: Any) -> Any:
        """Call a step of all the environments, which uses `call` while `is_on`."""
        self._steps += 1
        if self._steps == 1:
            self._first = self._state()
        elif self._steps == _TRIAL_STEPS:
            self.is_on = self.has_drawn
        elif not self._steps % _PERIOD and not self._is_shared:
            self._is_shared = self._state() != self._first
        if self.has_drawn or not self._is_shared:
            return step(*inputs)
        before, result = self._state(), step(*inputs)  # is it the environments that draw?
        if self._state() != before:
            self.is_on = self.has_drawn = True
            warnings.warn(
                "the environment has begun to draw from a global random generator. It is seeded "
                "from here on, but its first draws were not, so this run does not repeat exactly; "
                "draw from self.np_random",
                RlweaveWarning,
                stacklevel=2,
            )
        return result

    def _state(self) -> Any:
        torch = sys.modules.get(self._torchs)
        torchs = torch and torch.default_generator.get_state().numpy().tobytes()
        return random.getstate(), pickle.dumps(get_bit_generator().state), torchs

    def _streams_of(self, index: int) -> dict[str, Any]:
        if index not in self._streams:
            seed, torch = self._seeds[index], sys.modules.get(self._torchs)
            self._streams[index] = {
                "numpy": np.random.MT19937(seed),
                "python": random.Random(seed).getstate(),
                "torch": torch and torch.Generator().manual_seed(seed).get_state().numpy(),
            }
        return self._streams[index]

    def save(self, index: int) -> dict[str, Any] | None:
        if not self.has_drawn:
            return None
        streams = self._streams_of(index)
        return streams | {"numpy": streams["numpy"].state}

    def load(self, index: int, saved: dict[str, Any] | None) -> None:
        if saved is not None:
            self.is_on = self.has_drawn = True
            streams = self._streams_of(index)
            streams["numpy"].state = saved["numpy"]
            streams |= {name: x for name, x in saved.items() if name != "numpy"}


def _swap(streams: dict[str, Any]) -> dict[str, Any]:
    """Make them the global ones, and return those that were. torch may not be in use."""
    before = {"numpy": get_bit_generator(), "python": random.getstate(), "torch": None}
    set_bit_generator(streams["numpy"])
    random.setstate(streams["python"])
    if streams["torch"] is not None and (torch := sys.modules.get("torch")):
        before["torch"] = torch.default_generator.get_state().numpy()
        torch.default_generator.set_state(torch.from_numpy(streams["torch"]))
    return before
