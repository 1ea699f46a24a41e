"""A teacher that labels a student's own steps (DAgger; Ross, Gordon and Bagnell, AISTATS 2011)."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from gymnasium import spaces

from rlweave.envs import EnvManager
from rlweave.envs.agents.groups import by_group, joined
from rlweave.envs.fit import require_fitting_spaces
from rlweave.framework import ConfigError, Middleware, OnlineRLContext, middleware
from rlweave.framework.batch import as_batch, as_dict
from rlweave.framework.tree import Path, leaf_at
from rlweave.middleware.collect import follower


def teacher_labeler(teacher: Any, env: EnvManager) -> Middleware:
    """Store the action that a teacher would take as `inference_output.label`, for a `BCPolicy`.

    Give it to `collector` as `before_step`. It works on a copy of the teacher, which
    keeps its own normaliser and its own memory, and is saved with the run.

    Args:
        teacher: Any policy for the environment's observations, or for one entry of their Dict.
    """
    teacher, path = copy.deepcopy(teacher), _part_for(teacher, env)
    reset, follow = getattr(teacher, "reset", None), follower(teacher, env)
    env.place(teacher)

    @middleware(
        reads=("obs", "inference_output"), writes="inference_output.*", uses={"teacher": teacher}
    )
    def teacher_labeler(ctx: OnlineRLContext) -> Iterator[None]:
        if reset and not env.steps_taken:
            reset(env.filled(1) > 0)
        masks = {} if env.action_mask is None else {"action_mask": as_batch(env.action_mask)}
        obs = as_batch(leaf_at(as_dict(ctx.obs), path))
        label = as_dict(teacher.collect(obs, deterministic=True, **masks)[0])
        own = as_dict(ctx.inference_output) or {}
        if len(env.groups) > 1:
            labels = by_group(env.groups, label).items()
            own = joined(env.groups, {k: own.get(k, {}) | {"label": x} for k, x in labels})
        ctx.inference_output = own if len(env.groups) > 1 else own | {"label": label}
        yield
        if follow and env.last_step:
            follow(env.last_step)

    return teacher_labeler


def _part_for(teacher: Any, env: EnvManager) -> Path:
    """Where in an observation the teacher's own is."""
    space, own = env.observation_space, getattr(teacher, "observation_space", None)
    is_inside = isinstance(space, spaces.Dict) and not env.groups and own not in (None, space)
    fitting = [key for key, part in space.items() if part == own] if is_inside else []
    fitting = ["privileged"] if "privileged" in fitting else fitting
    if len(fitting) > 1:
        raise ConfigError(
            f"the teacher could be for any of the observations {', '.join(fitting)}; call its "
            "own one privileged"
        )
    seen = SimpleNamespace(action_space=env.action_space) if fitting else env
    fix = "use its environment, and hide a part from the student by PrivilegedObservation"
    require_fitting_spaces("the teacher", teacher, seen, fix)
    return tuple(map(str, fitting))
