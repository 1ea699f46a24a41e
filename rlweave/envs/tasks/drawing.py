"""Pictures of the bundled tasks that take place in a plane."""

from collections.abc import Iterable
from typing import Any

import numpy as np

_PIXELS = 256


def draw_discs(discs: Iterable[tuple[Any, float, tuple[int, int, int]]], reach: float) -> Any:
    """An RGB image of the square ±`reach`, y upwards. A disc is its centre, radius and colour."""
    image = np.full((_PIXELS, _PIXELS, 3), 255, np.uint8)
    axis = np.linspace(-reach, reach, _PIXELS)
    for (x, y), radius, colour in discs:
        image[np.hypot(axis - x, axis[::-1, None] - y) <= radius] = colour
    return image
