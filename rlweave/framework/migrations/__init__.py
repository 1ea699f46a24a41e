"""Brings what an earlier release stored up to today's format, as it is read."""

from typing import Any

from rlweave.framework.migrations import data, defaults, envs, runs

FORMAT_VERSION = 3

# By the format that they start from. Each changes the content in place.
_STEPS = {1: (envs.from_1, data.from_1, runs.from_1), 2: (defaults.from_2, envs.from_2)}


def upgraded(kind: str, version: int, content: Any) -> Any:
    """`kind` is "checkpoint", "policy", "reward", "dataset" or "config"."""
    for start in range(version, FORMAT_VERSION):
        for step in _STEPS[start]:
            step(kind, content)
    return content
