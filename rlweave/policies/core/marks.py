"""What a method says of itself. An override has no mark, so it gets the safe treatment."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def takes_arrays(collect: F) -> F:
    """Mark a `collect` that takes NumPy arrays too, which spares making tensors at every step."""
    collect.takes_arrays = True  # type: ignore[attr-defined]
    return collect


def ignores_padding(update: F) -> F:
    """Mark an `update` that leaves out rows whose `weight` is 0, so that batches keep one size."""
    update.ignores_padding = True  # type: ignore[attr-defined]
    return update
