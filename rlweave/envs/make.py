"""`make_env`: from an id, a factory or a VectorEnv to a manager."""

import difflib
import functools
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, Literal

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

from rlweave.envs.backend import Backend
from rlweave.envs.local import LocalEnvs
from rlweave.envs.manager import USUAL_MASK_KEY, EnvManager
from rlweave.envs.vector import VectorEnvs
from rlweave.envs.workers import WorkerEnvs
from rlweave.envs.wrappers import parse_wrapper
from rlweave.framework.errors import ConfigError, EnvError, RlweaveError, import_extra
from rlweave.framework.options import Count, Natural, Positive, check

Wrapper = str | Callable[[Any], Any]
Vectorizer = Literal["separate", "native", "envpool"]

# The extra, and the module that it brings, behind each family of Gymnasium's environments.
_EXTRAS = {
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
}


def make_env(
    env: str | Callable[..., gym.Env] | VectorEnv,
    num_envs: int | None = None,
    *,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    vector: Vectorizer = "separate",
    workers: int = 0,
    timeout: float | None = 120.0,
    restart: bool = False,
    mask_key: str | None = USUAL_MASK_KEY,
    replay_limit: int = 100_000,
) -> EnvManager:
    """Build a manager over `num_envs` environments (by default one, or all of a VectorEnv).

    Args:
        env: A Gymnasium id, `module:Id`, a function or class that makes one environment, or a
            VectorEnv in any autoreset mode.
        seed: With each environment's index and episode number, it gives that episode's seed.
        env_kwargs: Keywords for `gymnasium.make` or the factory.
        wrappers: Callables, or text such as "FrameStackObservation(stack_size=4)", inner first.
        vector: For an id, "native" takes Gymnasium's own vector version and "envpool" EnvPool's.
        workers: Processes to share the environments between; 0 steps them in this one.
        timeout: Seconds that a worker may take to answer.
        restart: Replace a worker that fails in a step, and count its episodes as truncated.
        mask_key: The observation key or `info` key of the action mask; `None` ignores masks.
        replay_limit: The most actions that are kept to restore one environment or VectorEnv.
    """
    count = check("num_envs", 1 if num_envs is None else num_envs, Count)
    seed, workers = check("seed", seed, Natural), check("workers", workers, Natural)
    timeout, vector = (
        check("timeout", timeout, Positive | None),
        check("vector", vector, Vectorizer),
    )
    shared: Any = {"mask_key": mask_key, "replay_limit": check("replay_limit", replay_limit, Count)}
    is_vector = isinstance(env, VectorEnv) or vector != "separate"
    if workers > count or (workers and is_vector):
        raise ConfigError(
            "a vector environment runs itself; leave workers at 0"
            if is_vector
            else f"{workers} workers cannot share {count} environments; raise num_envs"
        )
    if restart and not workers:
        raise ConfigError("restart replaces worker processes; set workers to 1 or more")
    backend: Backend
    if is_vector:
        made = _vector_env(env, num_envs, vector, dict(env_kwargs or {}), wrappers)
        backend = VectorEnvs(made, **shared)
    elif workers:
        factory = env_factory(env, env_kwargs, wrappers)
        backend = WorkerEnvs(factory, count, workers, timeout=timeout, restart=restart, **shared)
    else:
        backend = LocalEnvs(env_factory(env, env_kwargs, wrappers), range(count), **shared)
    return EnvManager(backend, seed=seed, mask_key=mask_key)


def env_factory(
    env: Any, env_kwargs: Mapping[str, Any] | None = None, wrappers: Sequence[Wrapper] = ()
) -> Callable[[], gym.Env]:
    """A function that builds one wrapped environment, here or in a worker."""
    if isinstance(env, str):
        # The spec, not the id, goes to workers: they have not seen the user's `register` call.
        env = functools.partial(_from_spec, _find_spec(env))
    elif not callable(env):
        raise ConfigError(
            f"make_env takes an id, a factory or a VectorEnv, not a {type(env).__name__}; "
            "for one environment that you have built, pass `lambda: env`"
        )
    return functools.partial(_build, env, dict(env_kwargs or {}), _parsed(wrappers, vector=False))


def _parsed(wrappers: Sequence[Wrapper], vector: bool) -> list[Callable[[Any], Any]]:
    wrappers = [wrappers] if isinstance(wrappers, str) else wrappers
    if odd := [w for w in wrappers if not isinstance(w, str) and not callable(w)]:
        raise ConfigError(f"a wrapper is text, or a function of the environment, not {odd[0]!r}")
    return [parse_wrapper(w, vector=vector) if isinstance(w, str) else w for w in wrappers]


def _build(factory: Any, kwargs: dict[str, Any], wrappers: list[Callable[[Any], Any]]) -> Any:
    return functools.reduce(lambda env, wrap: wrap(env), wrappers, factory(**kwargs))


def _find_spec(name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import_extra("ale_py", "atari", env_id)
        import_extra("cv2", "atari", env_id)
    if module:
        try:
            import_module(module)
        except (ImportError, TypeError) as error:
            raise ConfigError(f"cannot import {module!r} for {name!r}: {error}") from error
    if env_id not in gym.registry:
        near = difflib.get_close_matches(env_id, gym.registry, n=1)
        raise ConfigError(
            f"unknown environment {env_id!r}; "
            + (f"did you mean {near[0]!r}?" if near else "give one of your own as module:Id")
        )
    spec = gym.spec(env_id)
    for family, (needed, extra) in _EXTRAS.items():
        if str(spec.entry_point).startswith(family):
            import_extra(needed, extra, env_id)
    return spec


def _from_spec(spec: EnvSpec, /, **kwargs: Any) -> gym.Env:
    is_atari = str(spec.entry_point).startswith("ale_py")
    if not is_atari or kwargs.keys() & {"obs_type", "frameskip"}:
        return gym.make(spec, **kwargs)
    # Mnih et al. 2015: no-op starts, every 4th frame max-pooled, grey 84×84, stacks of 4.
    screens = gym.wrappers.AtariPreprocessing(gym.make(spec, frameskip=1, **kwargs))
    return gym.wrappers.FrameStackObservation(screens, 4)


def _vector_env(
    env: Any, count: int | None, vector: str, kwargs: dict[str, Any], wrappers: Sequence[Wrapper]
) -> VectorEnv:
    factory: Any
    if isinstance(env, VectorEnv):
        if kwargs or count not in (None, env.num_envs):
            raise ConfigError("a VectorEnv is already built; leave out num_envs and env_kwargs")
        factory = lambda: env  # noqa: E731
    elif not isinstance(env, str):
        raise ConfigError(f"vector={vector!r} needs an environment's id, not a factory")
    elif vector == "envpool":
        factory = functools.partial(_Pool, env, count or 1)
    elif (spec := _find_spec(env)).vector_entry_point is None:
        raise ConfigError(f"{env} has no native vector version; use vector='separate'")
    else:
        factory = functools.partial(gym.make_vec, spec, count or 1, "vector_entry_point")
    try:
        return _build(factory, kwargs, _parsed(wrappers, vector=True))
    except RlweaveError:
        raise
    except Exception as error:
        raise EnvError(f"{env} could not be built: {type(error).__name__}: {error}") from error


class _Pool(VectorWrapper):
    """EnvPool takes its seed only when it is made, so a seeded reset makes a new pool."""

    def __init__(self, env_id: str, count: int, /, **kwargs: Any) -> None:
        envpool = import_extra("envpool", "envpool", "vector='envpool'")
        self._make = functools.partial(envpool.make_gymnasium, env_id, num_envs=count, **kwargs)
        super().__init__(self._make())

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.env.close()
            self.env = self._make(seed=seed)
        return self.env.reset(options=options)
