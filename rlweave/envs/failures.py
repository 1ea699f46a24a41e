"""Predicates for `failure_detector`. Each is given the last transition of an episode."""

from typing import Any

# Configs name these as rlweave.envs.failures:NAME.
__all__ = ["lander_crashed", "terminated"]


def terminated(step: dict[str, Any]) -> bool:
    """For tasks that only a failure can terminate, such as Hopper."""
    return bool(step["terminated"])


def lander_crashed(step: dict[str, Any]) -> bool:
    """LunarLander's hull hit the ground, or it left the screen.

    Its only other termination is coming to rest, when Box2D sets the velocities to exactly 0.
    """
    return bool(step["terminated"] and step["next_obs"][[2, 3, 5]].any())
