"""Migrations of logs, checkpointers and run settings."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    pass
