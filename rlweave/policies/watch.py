"""Notices, in a few microseconds, that some Python state is no longer what it was."""

import copy
from collections.abc import Callable, Iterable
from operator import getitem, is_
from typing import Any, TypeVar

from torch import Tensor, nn

from rlweave.framework.edits import Stretch

F = TypeVar("F", bound=Callable[..., Any])

# Where any module keeps its children, weights and hooks.
MODULE_TABLES = tuple(name for name, x in vars(nn.Module()).items() if isinstance(x, dict))
# Those that can change what it computes. A hook's flags are set along with the hook.
LIVE_TABLES = tuple(
    name for name in MODULE_TABLES if not any(x in name for x in ("state_dict", "_hooks_"))
)


def untraced(function: F) -> F:
    """Mark code that no compiled or recorded path runs, so that none watches what it reads."""
    function.is_untraced = True  # type: ignore[attr-defined]
    return function


class Watch:
    """Holds for as long as the `containers` and the `(object, name)` attributes stay as they are.

    Args:
        entries: `(dict, key)` pairs, for dicts whose other entries do not matter.
        readings: `(function, objects)` pairs, whose results must stay equal too.
    """

    _held_in: Stretch | None = None

    def __init__(
        self,
        containers: Iterable[Any] = (),
        attributes: Iterable[tuple[Any, str]] = (),
        entries: Iterable[tuple[Any, Any]] = (),
        readings: Iterable[tuple[Callable[[Any], Any], list[Any]]] = (),
    ) -> None:
        containers = [each for each in containers if isinstance(each, dict | list | set)]
        attributes, entries = list(attributes), list(entries)
        self._empty = [each for each in containers if not each]
        self._filled = [each for each in containers if each]
        self._copies = [*map(copy.copy, self._filled)]
        # A tensor with one element equals any other of that value, so it goes by identity. Any
        # other tensor that is replaced makes the comparison raise.
        entries += [(each, key) for each in self._filled for key in _keys_of_tensors(each)]
        self._equal: list[Any] = []
        self._same: list[Any] = []
        for read, pairs in ((getattr, attributes), (getitem, entries)):
            for is_tensor, checks in ((False, self._equal), (True, self._same)):
                if chosen := [p for p in pairs if isinstance(read(*p), Tensor) == is_tensor]:
                    arguments = tuple(zip(*chosen, strict=True))
                    checks.append((read, arguments, [*map(read, *arguments)]))
        self._equal += [(read, (each,), [*map(read, each)]) for read, each in readings if each]

    def holds_in(self, stretch: Stretch) -> bool:
        """The same as `holds`, but it looks only once while the stretch is open."""
        if self._held_in is not stretch or not stretch.is_open:
            self._held_in = stretch if self.holds() else None
        return self._held_in is stretch

    def covers(self) -> set[int]:
        """The ids of its containers."""
        return set(map(id, (*self._empty, *self._filled)))

    def holds(self) -> bool:
        try:
            for read, arguments, values in self._same:
                if not all(map(is_, map(read, *arguments), values)):
                    return False
            for read, arguments, values in self._equal:
                if [*map(read, *arguments)] != values:
                    return False
            return self._filled == self._copies and not any(self._empty)
        except (AttributeError, LookupError, RuntimeError, ValueError):
            return False  # something is gone, or has become an array

    def __reduce__(self) -> tuple[Any, ...]:
        return Expired, ()  # a copy of its owner has other containers


class Expired(Watch):
    def holds(self) -> bool:
        return False


def _keys_of_tensors(container: Any) -> list[Any]:
    if isinstance(container, set):
        return []
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [key for key, value in items if isinstance(value, Tensor) and value.numel() == 1]
