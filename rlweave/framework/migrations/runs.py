"""Migrations of logs, checkpointers and run settings."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    """A checkpointer held no settings, and no score that a best policy must beat."""
    for name, state in content.get("objects", {}).items() if kind == "checkpoint" else ():
        if name.partition("#")[0] == "checkpointer":
            state |= {"settings": {}, "to_beat": None}
        elif isinstance(state, dict) and state.keys() == {"context", "objects"}:  # a subtask's
            from_1(kind, state)
