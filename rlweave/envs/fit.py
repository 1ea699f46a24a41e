"""Whether something that was made for two spaces fits an environment's."""

from typing import Any

from rlweave.envs.spaces import Codec
from rlweave.framework.errors import ConfigError


def require_fitting_spaces(
    name: str, own: Any, env: Any, fix: str, *, observation_bounds: bool = False
) -> None:
    """Compare the `observation_space` and the `action_space`, where both sides have them.

    The order of a Dict does not count, nor an observation's bounds unless that is asked for.
    """
    _require_same_groups(name, own, env, fix)
    for kind, has_bounds in (("observation", observation_bounds), ("action", True)):
        pair = [getattr(side, f"{kind}_space", None) for side in (own, env)]
        if None not in pair and _form(pair[0], has_bounds) != _form(pair[1], has_bounds):
            ours, theirs = (" ".join(str(space).split()) for space in pair)
            raise ConfigError(
                f"{name}'s {kind} space is {ours}, but the environment's is {theirs}; {fix}"
            )


def _require_same_groups(name: str, own: Any, env: Any, fix: str) -> None:
    ours, theirs = (
        [(key, list(group.agents)) for key, group in getattr(side, "groups", {}).items()]
        for side in (own, env)
    )
    if max(len(ours), len(theirs)) < 2 or ours == theirs:
        return
    if ours:
        raise ConfigError(f"{name} is for the groups {dict(ours)}, not {dict(theirs)}; {fix}")
    if hasattr(own, "observation_space"):
        raise ConfigError(
            f"the environment's agents are in the groups {', '.join(dict(theirs))}, and each "
            "needs a policy of its own; train them with ppo, mappo, dqn, sac or td3, or in "
            "Python with a Team, as policy_for(env, PPOPolicy) gives"
        )


def _form(space: Any, has_bounds: bool) -> dict[Any, Any]:
    return {
        leaf.path: (leaf.shape, (leaf.is_box and not has_bounds) or leaf.space)
        for leaf in Codec(space).leaves
    }
