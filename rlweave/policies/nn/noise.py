"""Noise for `draw_noise`: arrays, or tensors that are drawn on a simulator's device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# NumPy would convert a type and a number at each step.
_FLOAT32, _FLOOR = np.dtype(np.float32), np.array(1e-30, np.float32)
_FEW = 512
_DROWNING = 1e30  # noise of this size leaves nothing of the values that it is added to


class DeviceGenerator(np.random.Generator):
    """It shares the state of `rng`, and asks the functions here for tensors on `device`."""

    def __init__(self, rng: np.random.Generator, device: torch.device) -> None:
        super().__init__(rng.bit_generator)
        self.device, self._generator = device, torch.Generator(device)

    def draw(self, function: Any, shape: tuple[int, ...]) -> Tensor:
        self._generator.manual_seed(self.bit_generator.random_raw() >> 1)
        return function(shape, generator=self._generator, device=self.device)


def generator_for(rng: np.random.Generator, device: torch.device, size: int) -> np.random.Generator:
    """For draws of `size` numbers. NumPy gives a few numbers on the CPU much sooner than torch."""
    return rng if device.type == "cpu" and size <= _FEW else DeviceGenerator(rng, device)


def normal_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Standard normal, in float32."""
    if type(rng) is DeviceGenerator:
        return rng.draw(torch.randn, shape)
    return rng.standard_normal(shape, _FLOAT32)


def gumbel_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Added to logits, it makes their largest a sample. It is finite, so it never beats a mask."""
    if type(rng) is DeviceGenerator:
        return rng.draw(torch.rand, shape).clamp_(min=1e-30).log_().neg_().log_().neg_()
    return -np.log(rng.standard_exponential(shape, _FLOAT32) + _FLOOR)


def epsilon_noise(rng: np.random.Generator, shape: tuple[int, int], epsilon: float) -> Any:
    """Added to Q-values [rows, actions], it makes a row's largest random with this chance."""
    rows, size = shape
    if type(rng) is DeviceGenerator:
        draws = rng.draw(torch.rand, (rows, 1 + size))
        return draws[:, 1:] * _DROWNING * (draws[:, :1] < epsilon)
    noise = np.zeros(shape, _FLOAT32)
    # For the usual single environment, a plain number is drawn much sooner than an array.
    for row, draw in enumerate([rng.random()] if rows == 1 else rng.random(rows).tolist()):
        if draw < epsilon:
            noise[row] = rng.random(size) * _DROWNING
    return noise
