"""Migrations of policies and learners."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    pass
