"""Lets a loop look for edits to a policy once, where none of its steps can make one."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar

F = TypeVar("F")


def makes_no_edits(function: F) -> F:
    """Mark a method or a schedule that changes no policy's layers, hooks or attributes.

    A loop of such code looks for edits only as it begins. Changing a tensor in place is no edit.
    """
    function.makes_no_edits = True  # type: ignore[attr-defined]
    return function


def may_edit(*functions: Any) -> bool:
    """Whether any of these is a user's code that has no such mark."""
    for function in functions:
        is_ours = str(getattr(function, "__module__", "")).startswith("rlweave.")
        if not is_ours and callable(function) and not hasattr(function, "makes_no_edits"):
            return True
    return False


class Stretch:
    """One call of a loop. While it `is_open`, no code has run that could have made an edit.

    Each of the `learners` is told as it begins, and closes it on running any code of a user's.
    """

    __slots__ = ("is_open",)

    def __init__(self, learners: Iterable[Any] = ()) -> None:
        self.is_open = bool(learners)
        for learner in learners:
            learner.begin_stretch(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_open = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Stretch, ()  # a copy of a learner is in no loop
