"""Decides how each leaf of an observation is read: as values, as a picture or as a grid."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlweave.envs.spaces import BoxToNormalize, Leaf
from rlweave.framework.errors import ConfigError, suggest

# Grid worlds declare their codes as bytes from 0 to 255 too, so only its size tells a picture.
_LEAST_PICTURE_SIDE = 32
_LAYOUTS = {"": None, "-channels-first": False, "-channels-last": True}
_WORDS = ("values", *(kind + layout for kind in ("picture", "grid") for layout in _LAYOUTS))


class Reading(NamedTuple):
    kind: str = "values"
    channels_last: bool = False

    def __str__(self) -> str:
        layout = "last" if self.channels_last else "first"
        return self.kind if self.kind == "values" else f"{self.kind}-channels-{layout}"

    def top(self, leaf: Leaf) -> float:
        """The number that becomes 1, or infinity if the leaf's bounds do not say."""
        if self.kind == "picture":
            return max(float(leaf.bounds()[1].max()), 1.0)
        size = max(float(np.abs(leaf.bounds()).max()), 1.0)
        return size if size <= 255 else math.inf


def leaf_name(leaf: Leaf) -> str:
    return ".".join(("obs", *leaf.path))


def choose_readings(leaves: Sequence[Leaf], read_as: Mapping[str, str]) -> list[Reading]:
    names = [*map(leaf_name, leaves)]
    for name in sorted(read_as.keys() - set(names)):
        raise ConfigError(f"read_as names {name!r}, which is no leaf; {suggest(name, names)}")
    return [named_reading(x, read_as.get(leaf_name(x)) or _usual_kind(x)) for x in leaves]


def named_reading(leaf: Leaf, word: str) -> Reading:
    if word not in _WORDS:
        raise ConfigError(f"read_as cannot be {word!r}; {suggest(str(word), _WORDS)}")
    if word == "values":
        return Reading()
    if not leaf.is_box or len(leaf.shape) not in (2, 3, 4):
        raise ConfigError(
            f"{leaf_name(leaf)} is {leaf.space}, and only a Box of two to four dimensions can be "
            f"read as a {word}; change read_as"
        )
    kind = word.partition("-")[0]
    is_last = _LAYOUTS[word.removeprefix(kind)]
    return Reading(kind, _has_channels_last(leaf) if is_last is None else is_last)


def _has_channels_last(leaf: Leaf) -> bool:
    a, b, c = (1, *leaf.shape)[-3:]
    return len(leaf.shape) > 2 and (a == b or (b != c and c < a))


def _usual_kind(leaf: Leaf) -> str:
    if not leaf.is_box or len(leaf.shape) not in (2, 3, 4):
        return "values"
    low, high = leaf.bounds()
    short, long = sorted(leaf.shape[-3:-1] if _has_channels_last(leaf) else leaf.shape[-2:])
    if leaf.is_image:
        is_bytes = low.min() == 0 and high.max() == 255
        return "picture" if is_bytes and short >= _LEAST_PICTURE_SIDE else "grid"
    if len(leaf.shape) == 2:
        holds_codes = leaf.space.dtype == np.uint8 and high.max() == 255
    else:  # not a stack of measurements, which the normaliser suits better
        holds_codes = leaf.dtype.kind != "f" or (low.min() >= 0 and high.max() <= 255)
    is_grid = holds_codes and short >= 3 and long <= 4 * short
    return "grid" if is_grid and not isinstance(leaf.space, BoxToNormalize) else "values"
