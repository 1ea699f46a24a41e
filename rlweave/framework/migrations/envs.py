"""Migrations of environments and their settings."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    if kind != "config":
        return
    if _may_be_adapted(content):
        content.setdefault("env_as_is", True)
    if "env_timeout" in content and not content.get("env_workers"):
        content["env_timeout"] = 120.0  # no value had any effect, and this one still has none


def from_2(kind: str, content: Any) -> None:
    """The global generators' streams were the first of an environment's layers."""
    if kind == "config" and content.get("world_state"):
        content.setdefault("pool_agents_above", "None")
    if kind != "checkpoint":
        return
    if isinstance(content, dict) and {"global_random", "layers", "log"} <= content.keys():
        content["global_streams"] = content["layers"].pop(0) if content["global_random"] else None
        del content["global_random"]
    elif isinstance(content, dict) and {"episode_step", "simulator"} <= content.keys():
        task = content["simulator"]  # a bundled one had a column for each environment
        if isinstance(task, dict) and task.keys() == {"state", "steps", "rng"}:
            task |= {"state": task["state"].T.contiguous(), "used": 0}
    elif isinstance(content, dict | list):  # environments may be inside any other state
        for part in content.values() if isinstance(content, dict) else content:
            from_2(kind, part)


def _may_be_adapted(config: dict[str, Any]) -> bool:
    """Whether it may be Atari, normalise observations, or give text for a switch.

    Format 1 adapted none of those, and its policies learned from what they got. A user's own code
    may be any of them. Every other environment is the same with `env_as_is` as without.
    """
    wrappers, keywords = config.get("wrappers"), config.get("env_kwargs")
    names = [config.get("env"), *(wrappers if isinstance(wrappers, list) else ())]
    foreign = " ".join(str(name) for name in names if not str(name).startswith("rlweave."))
    values = keywords.values() if isinstance(keywords, dict) else ()
    return (
        any(
            sign in foreign for sign in (":", "ALE/", "NoFrameskip", "NormalizeObservation", *"'\"")
        )
        or any(isinstance(value, str | None) for value in values)
        or config.get("vector") == "envpool"
    )
