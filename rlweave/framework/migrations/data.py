"""Migrations of buffers."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    """An n-step buffer had one unfinished episode for each id, and now has a list of them."""
    if kind != "checkpoint":
        return
    if isinstance(content, dict) and {"settings", "pushed", "successors"} <= content.keys():
        if links := content["successors"]:
            links["tails"] = {episode: [tail] for episode, tail in links["tails"].items()}
    elif isinstance(content, dict | list | tuple):  # a buffer may be inside any other state
        for part in content.values() if isinstance(content, dict) else content:
            from_1(kind, part)
