"""Migrations of environments and their settings."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    pass
