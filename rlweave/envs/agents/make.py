"""From `pettingzoo/MODULE`, or a factory of such environments, to worlds and their manager."""

import difflib
import functools
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rlweave.envs.agents.manager import AgentManager
from rlweave.envs.agents.turns import SavingTurnWorld, TurnManager, TurnWorld
from rlweave.envs.agents.world import SavingWorld, World, WorldSpace
from rlweave.envs.errors import close_env
from rlweave.envs.gym.backend import Backend
from rlweave.envs.gym.manager import ArrayManager
from rlweave.envs.keywords import plain_keywords
from rlweave.envs.layers import is_from, saves_itself
from rlweave.envs.manager import EnvManager
from rlweave.framework.errors import ConfigError, import_extra
from rlweave.framework.options import Count, Options
from rlweave.framework.user_code import import_users

USUAL_MOST_AGENTS = 32  # beyond it, each agent's copy of all the others' observations is too large
PREFIX = "pettingzoo/"
TeamReward = Literal["group", "all"]


@dataclass(frozen=True, kw_only=True)
class Agents(Options):
    """What `make_env` is told about several agents."""

    groups: Mapping[str, Any] = field(default_factory=dict)
    agent_index: bool = False
    world_state: bool = False
    team_reward: TeamReward | None = None
    pool_agents_above: Count | None = USUAL_MOST_AGENTS

    def world(self, factory: Callable[[], Any], mask_key: str | None) -> Any:
        """What the factory builds; as a `World` if it is PettingZoo's."""
        env = factory()
        if not is_from(env, "pettingzoo") and not _is_like_pettingzoos(env):
            return env
        try:
            env = _parallel(env)
            kinds = (TurnWorld, SavingTurnWorld) if _takes_turns(env) else (World, SavingWorld)
            kind = kinds[saves_itself(env)]
            shown: Any = {"agent_index": self.agent_index, "world_state": self.world_state}
            shown |= {"groups": self.groups, "pool_agents_above": self.pool_agents_above}
            return kind(env, mask_key=mask_key, **shown)
        except ConfigError:
            close_env(env)
            raise

    def manager(self, backend: Backend, *, seed: int, mask_key: str | None) -> EnvManager:
        if isinstance(backend.observations.space, WorldSpace):
            worlds = ArrayManager(backend, seed=seed, mask_key=None)
            kind = TurnManager if backend.observations.space.takes_turns else AgentManager
            return kind(worlds, mask_key=mask_key, team_reward=self.team_reward)
        if self != Agents():
            backend.close()
            self.refuse()
        return ArrayManager(backend, seed=seed, mask_key=mask_key)

    def refuse(self) -> None:
        """Where there is one agent, none of these has a meaning."""
        for name in (
            name for name, value in self.to_dict().items() if value != vars(Agents())[name]
        ):
            who = "world_state, which mappo uses," if name == "world_state" else name
            raise ConfigError(
                f"{who} is for several agents, and this environment has one; give a PettingZoo "
                f"environment, such as {PREFIX}mpe2.simple_spread_v4"
            )


def _is_like_pettingzoos(env: Any) -> bool:
    return callable(getattr(type(env), "observation_space", None)) and hasattr(env, "reset")


def _takes_turns(env: Any) -> bool:
    return hasattr(type(env), "last")


def _parallel(env: Any) -> Any:
    if not (_takes_turns(env) and getattr(env, "metadata", {}).get("is_parallelizable")):
        return env
    conversions = import_extra("pettingzoo.utils.conversions", "pettingzoo", "an AEC environment")
    return conversions.aec_to_parallel(env)


def world_module(env: Any) -> str | None:
    """The module that `pettingzoo/MODULE` names; `None` for any other environment."""
    return env.removeprefix(PREFIX) if isinstance(env, str) and env.startswith(PREFIX) else None


def world_factory(name: str, kwargs: dict[str, Any], *, as_is: bool) -> Callable[[], Any]:
    """`MODULE.parallel_env(**kwargs)`, or else its `env`, made parallel if it allows that."""
    module = _imported(name)
    if not callable(make := getattr(module, "parallel_env", getattr(module, "env", None))):
        raise ConfigError(
            f"{name} has no parallel_env or env; name the environment's own module, as in "
            f"{PREFIX}mpe2.simple_spread_v4"
        )
    # PettingZoo's factories take **kwargs, and pass them on to the class.
    raw = getattr(module, "raw_env", None)
    kwargs = kwargs if as_is else plain_keywords(raw if inspect.isclass(raw) else make, kwargs)
    return functools.partial(_made_parallel, make, kwargs)


def _made_parallel(make: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    return _parallel(make(**kwargs))


def _imported(name: str) -> Any:
    if ":" in name:
        raise ConfigError(f"a class needs no {PREFIX} before it; give the environment as {name}")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(
            f"{PREFIX} takes a module's name, as in {PREFIX}mpe2.simple_spread_v4, not {name!r}"
        )
    if (package := name.partition(".")[0]) in ("pettingzoo", "mpe2"):
        import_extra(package, "pettingzoo", f"{PREFIX}{name}")
    with warnings.catch_warnings():  # PettingZoo's own modules recommend its registry
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return import_users(name)
        except ConfigError as error:
            home, _, own = name.rpartition(".")
            found = pkgutil.iter_modules(getattr(sys.modules.get(home), "__path__", ()))
            known = [module.name for module in found]
            if own in known or not (near := difflib.get_close_matches(own, known, n=1)):
                raise
            message = f"there is no module {name!r}; did you mean {PREFIX}{home}.{near[0]}?"
            raise ConfigError(message) from error
