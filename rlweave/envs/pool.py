"""EnvPool's environments, under the manager's seed."""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from rlweave.envs.layers import is_from, layers, replaced
from rlweave.framework.errors import import_extra


class Pool(VectorWrapper):
    """EnvPool takes its seed only when it is made, so a seeded reset makes a new pool."""

    def __init__(self, pool: VectorEnv, make: Callable[..., VectorEnv]) -> None:
        super().__init__(pool)
        self._make = make

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.env.close()
            self.env = self._make(seed=seed)
        return self.env.reset(options=options)


def make_pool(env_id: str, count: int, /, **kwargs: Any) -> VectorEnv:
    envpool = import_extra("envpool", "envpool", "vector='envpool'")
    make = functools.partial(envpool.make_gymnasium, env_id, num_envs=count, **kwargs)
    return Pool(make(), make)


def with_seeded_pool(env: VectorEnv) -> VectorEnv:
    """If the user built a pool, later ones are made from its settings."""
    *wrappers, base = layers(env)
    if not is_from(base, "envpool") or any(isinstance(layer, Pool) for layer in wrappers):
        return env
    kind, spec = type(base), base.spec

    def make(seed: int) -> VectorEnv:
        return kind(type(spec)(spec.config._replace(seed=seed, env_seed=[])))

    return replaced(env, base, Pool(base, make))
