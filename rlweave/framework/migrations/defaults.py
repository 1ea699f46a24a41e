"""Migrations of settings whose defaults have changed. A stored run keeps how it learned."""

from typing import Any


def from_2(kind: str, content: Any) -> None:
    """A fork has its base's settings under a name of its own, so settings tell the recipes apart.

    Weights need nothing here: they bring their scaling with them as they load.
    """
    if kind == "checkpoint":
        objects = content.get("objects", {})
        for name in [name for name in objects if name.partition("#")[0] == "running_bonuses"]:
            objects[name.replace("running_bonuses", "usual_novelty")] = {"mean": 0.0, "steps": 0}
    if kind != "config":
        return
    policy = content.get("policy")
    if isinstance(policy, dict) and {"gamma", "normalize_observations"} <= policy.keys():
        policy.setdefault("normalize_values", False)
    if "eval_train_iters" in content or str(content.get("decay_env_steps", 0)).lower() == "none":
        content["decay_to"] = 1.0
    if "rnd_epochs" in content:
        content.setdefault("center_bonus", False)
    if "ordered_snippets" in content:
        content.setdefault("past_ends", False)
