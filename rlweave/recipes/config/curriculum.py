"""The settings of a curriculum, and the middleware that they ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlweave.envs import EnvManager
from rlweave.framework import ConfigError, Middleware, chain
from rlweave.framework.options import Count, Options, check
from rlweave.framework.schedules import Schedule
from rlweave.middleware import curriculum, score_curriculum


@dataclass(frozen=True, kw_only=True)
class CurriculumOptions(Options):
    curriculum: dict[str, Any] = field(default_factory=dict)
    """Attributes of the training environments, and the numbers to go through: g=[2,10] …"""
    curriculum_env_steps: Count | None = None
    """Go from the first number to the last over this many steps, in straight lines."""
    curriculum_stepwise: bool = False
    """Jump from each number to the next instead, as whole numbers must."""
    curriculum_score: float | None = None
    """Or go to the next number whenever the training episodes' mean return reaches this."""
    curriculum_episodes: Count = 20
    """Episodes in that mean."""

    def under_curriculum(self, env: EnvManager, collect: Middleware) -> Middleware:
        """`collect`, under the curriculum if there is one. `env` is asked about the names."""
        if not (points := self.curriculum_points()):
            return collect
        env.set_parameters(**{name: values[0] for name, values in points.items()})
        if self.curriculum_score is None:
            return chain(curriculum(**self.curriculum_schedules()), collect)
        levels = [dict(zip(points, row, strict=True)) for row in zip(*points.values(), strict=True)]
        return score_curriculum(
            collect, levels=levels, score=self.curriculum_score, episodes=self.curriculum_episodes
        )

    def curriculum_points(self) -> dict[str, Sequence[float]]:
        """Each parameter's numbers, once the settings have been checked against each other."""
        steps, score = self.curriculum_env_steps, self.curriculum_score
        if not self.curriculum and (steps or score is not None or self.curriculum_stepwise):
            raise ConfigError("the curriculum has no parameter; add --curriculum 'NAME=[A,B]'")
        if self.curriculum and (steps is None) == (score is None):
            raise ConfigError("a curriculum takes one of curriculum_env_steps and curriculum_score")
        points = {name: _points(name, given) for name, given in self.curriculum.items()}
        if score is not None and len({*map(len, points.values())}) > 1:
            raise ConfigError("give each parameter of the curriculum one number for each level")
        return points

    def curriculum_schedules(self) -> dict[str, Schedule]:
        steps = check("curriculum_env_steps", self.curriculum_env_steps, Count)
        points = self.curriculum_points().items()
        return {name: _through(values, steps, self.curriculum_stepwise) for name, values in points}


def _points(name: str, given: Any) -> Sequence[float]:
    if not isinstance(given, list | tuple) or len(given) < 2:
        raise ConfigError(
            f"the curriculum's {name} is {given!r}; give two numbers or more, as in {name}=[1,5]"
        )
    check(f"the curriculum's {name}", given, tuple[float, ...])
    return given  # as it is, so that whole numbers stay ints


def _through(values: Sequence[float], env_steps: int, is_stepwise: bool) -> Schedule:
    last = len(values) - 1
    if is_stepwise:
        return lambda ctx: values[min(ctx.env_step * last // env_steps, last)]
    places = np.linspace(0, env_steps, len(values))
    return lambda ctx: float(np.interp(ctx.env_step, places, values))
