from dataclasses import FrozenInstanceError, dataclass, field
from typing import Literal

import numpy as np
import pytest

from rlweave.framework import ConfigError
from rlweave.framework.options import Count, Fraction, Options, Positive


@dataclass(frozen=True, kw_only=True)
class Inner(Options):
    learning_rate: Positive = 0.1
    gamma: Fraction = 0.9


@dataclass(frozen=True, kw_only=True)
class Outer(Options):
    steps: Count | None = 5
    sizes: tuple[Count, ...] = (8,)
    kind: Literal["adam", "radam"] = "adam"
    fast: bool = False
    policy: Inner = field(default_factory=Inner)


def test_values_are_converted_and_merged_into_a_frozen_copy():
    merged = Outer().merged({"steps": 1e5, "sizes": [np.int64(2)], "policy": {"gamma": 1}})
    assert repr(merged) == (
        "Outer(steps=100000, sizes=(2,), kind='adam', fast=False, "
        "policy=Inner(learning_rate=0.1, gamma=1.0))"
    )
    assert Outer(steps="none").steps is None
    with pytest.raises(FrozenInstanceError):
        merged.steps = 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": 0}, "steps must be at least 1, not 0"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a finite number"),
        ({"sizes": 8}, r"sizes must be a list, such as \[8\]"),
        ({"sizes": [8, -1]}, "each of sizes must be at least 1"),
        ({"kind": "Adam"}, "did you mean 'adam'"),
        ({"fast": "yes"}, "fast must be true or false"),
        ({"policy": {"learning_rate": 0}}, "policy.learning_rate must be above 0"),
        ({"policy": {"gamma": float("nan")}}, "policy.gamma must be a finite number"),
        ({"policy": {"gama": 1}}, "unknown option 'policy.gama'; did you mean 'policy.gamma'"),
        ({"learning-rate": 1}, "did you mean 'policy.learning_rate'"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(ConfigError, match=message):
        Outer().merged(values)
