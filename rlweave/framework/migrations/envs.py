"""Migrations of environments and their settings."""

from typing import Any


def from_1(kind: str, content: Any) -> None:
    if kind != "config":
        return
    if _may_be_adapted(content):
        content.setdefault("env_as_is", True)
    if "env_timeout" in content and not content.get("env_workers"):
        content["env_timeout"] = 120.0  # no value had any effect, and this one still has none


def _may_be_adapted(config: dict[str, Any]) -> bool:
    """Whether it may be Atari or normalise observations, as a user's own code may.

    Format 1 had no Atari protocol, and its policies learned from what the wrapper gave them. Any
    other environment is the same with `env_as_is` as without.
    """
    wrappers = config.get("wrappers")
    names = [
        str(name) for name in (config.get("env"), *(wrappers if isinstance(wrappers, list) else ()))
    ]
    signs = ":", "ALE/", "NoFrameskip", "NormalizeObservation"
    is_suspect = any(
        sign in name for name in names for sign in signs if not name.startswith("rlweave.")
    )
    return is_suspect or config.get("vector") == "envpool"
