"""`make_env`: from an id, a factory or a VectorEnv to a manager."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from rlweave.envs.agents.groups import Members
from rlweave.envs.agents.make import (
    USUAL_MOST_AGENTS,
    Agents,
    TeamReward,
    world_factory,
    world_module,
)
from rlweave.envs.atari.make import game_as_is, separate_game, vector_game
from rlweave.envs.errors import FAILURES, failure
from rlweave.envs.gym import sizes
from rlweave.envs.gym.backend import Backend
from rlweave.envs.gym.local import LocalEnvs
from rlweave.envs.gym.seeding import require_seeded_task
from rlweave.envs.gym.timing import deadline, timed
from rlweave.envs.gym.vector import VectorEnvs
from rlweave.envs.gym.workers import WorkerEnvs, build_timeout
from rlweave.envs.keywords import plain_keywords
from rlweave.envs.layers import is_from
from rlweave.envs.manager import USUAL_MASK_KEY, EnvManager
from rlweave.envs.pool import make_pool
from rlweave.envs.registry import find_class, find_spec, is_atari, is_atari_spec
from rlweave.envs.wrappers import AlwaysBootstrap, parse_wrapper
from rlweave.framework.errors import ConfigError, RlweaveError
from rlweave.framework.given import given_value
from rlweave.framework.options import Count, Natural, Positive, check
from rlweave.framework.process import learner_rank, learner_seed

USUAL_TIMEOUT = 120.0
Wrapper = str | Callable[[Any], Any]
Vectorizer = Literal["separate", "native", "envpool", "tensor"]


def make_env(
    env: Any,
    num_envs: int | None = None,
    *,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    vector: Vectorizer = "separate",
    workers: int = 0,
    timeout: float | None = USUAL_TIMEOUT,
    restart: bool = False,
    mask_key: str | None = USUAL_MASK_KEY,
    replay_limit: int = 100_000,
    as_is: bool = False,
    device: Any = None,
    action_bound: float | None = None,
    groups: Members | None = None,
    agent_index: bool = False,
    world_state: bool = False,
    team_reward: TeamReward | None = None,
    pool_agents_above: int | None = USUAL_MOST_AGENTS,
) -> EnvManager:
    """Build a manager over `num_envs` environments (by default one, or all of a VectorEnv).

    Args:
        env: A Gymnasium id, `module:Id`, a function or class that makes one environment, that as
            `module:Class`, or a VectorEnv in any autoreset mode. For several agents,
            `pettingzoo/MODULE` or a function that makes a `ParallelEnv` or an `AECEnv`; each
            agent of each of these worlds is then a row.
        num_envs: Environments to step together.
        seed: With each environment's index and episode number, it gives that episode's seed.
        env_kwargs: Keywords for `gymnasium.make` or the factory.
        wrappers: Callables, or text such as "FrameStackObservation(stack_size=4)", inner first.
        vector: For an id, "native" takes Gymnasium's own vector version and "envpool" EnvPool's.
            With "tensor", `env` is a batched simulator, its factory, `module:factory`, or the id
            of a bundled task.
        workers: Processes to share the environments between; 0 steps them in this one.
        timeout: Seconds that environments may take to answer. The default holds only for workers.
        restart: Replace a worker that fails in a step, and count its episodes as truncated.
        mask_key: The observation key or `info` key of the action mask; `None` ignores masks.
        replay_limit: The most actions that are kept to restore one environment or VectorEnv.
        as_is: Adapt nothing: no Atari protocol, no hand-over of NormalizeObservation to the
            policy, and text in keywords stays text.
        device: For a tensor simulator, where it is built; by default where it chooses.
        action_bound: For a tensor simulator, limits its Box actions to this size.
        groups: By name, the agents that share a policy, as names or patterns such as "red_*".
            Of the other agents, those with equal spaces share one.
        agent_index: Add each agent's place in its group to its observation.
        world_state: Add `state()`, or else all agents' observations, for a critic to see.
        team_reward: Give each agent the mean reward of its "group", or of "all", to learn from.
        pool_agents_above: With more agents than this and no `state()`, the world's state is the
            mean and the deviation of each group's observations. `None` never pools them.
    """
    env = given_value("env", env)
    count = check("num_envs", 1 if num_envs is None else num_envs, Count)
    seed, workers = check("seed", seed, Natural), check("workers", workers, Natural)
    timeout, vector = (
        check("timeout", timeout, Positive | None),
        check("vector", vector, Vectorizer),
    )
    shared: Any = {"mask_key": mask_key, "replay_limit": check("replay_limit", replay_limit, Count)}
    restart = check("restart", restart, bool)
    shared["as_is"] = as_is = check("as_is", as_is, bool)
    is_vector = isinstance(env, VectorEnv) or vector != "separate"
    shown: Any = {"agent_index": agent_index, "world_state": world_state}
    shown["pool_agents_above"] = pool_agents_above
    given_groups: Any = groups or {}
    agents = Agents(groups=given_groups, team_reward=team_reward, **shown)
    if is_vector and world_module(env):
        raise ConfigError(f"{env} has no vector version; use vector='separate'")
    if workers > count or (workers and is_vector):
        raise ConfigError(
            "a vector environment runs itself; leave workers at 0"
            if is_vector
            else f"{workers} workers cannot share {count} environments; raise num_envs"
        )
    if restart and not workers:
        raise ConfigError("restart replaces worker processes; set workers to 1 or more")
    if vector == "tensor":
        from rlweave.envs.tensor.make import tensor_manager  # loads torch

        agents.refuse()
        if timeout not in (None, USUAL_TIMEOUT):
            raise ConfigError("a tensor simulator cannot be interrupted; leave out timeout")
        how: Any = {"seed": seed, "device": device, "action_bound": action_bound, "as_is": as_is}
        how |= {"env_kwargs": env_kwargs or {}, "wrappers": wrappers, "mask_key": mask_key}
        return tensor_manager(env, num_envs and count, **how)
    if device is not None or action_bound is not None:
        raise ConfigError("device and action_bound are for simulators; add vector='tensor'")
    _require_room(env, count, workers, is_vector)
    # Here the default would cost each step some microseconds, and would end a debugging session.
    limit = None if workers or timeout == USUAL_TIMEOUT else timeout
    backend: Backend
    with deadline(build_timeout(limit)):
        if is_vector:
            made = _vector_env(env, num_envs and count, vector, env_kwargs or {}, wrappers, as_is)
            backend = VectorEnvs(made, **shared)
        else:
            factory = env_factory(env, env_kwargs, wrappers, as_is=as_is)
            factory = functools.partial(agents.world, factory, mask_key)
            shared |= {"total": count, "seed": learner_seed(seed, learner_rank())}
            backend = (
                WorkerEnvs(factory, count, workers, timeout=timeout, restart=restart, **shared)
                if workers
                else LocalEnvs(factory, range(count), **shared)
            )
    return agents.manager(timed(backend, limit) if limit else backend, seed=seed, mask_key=mask_key)


def _require_room(env: Any, count: int, workers: int, is_vector: bool) -> None:
    each = sizes.VECTOR_BYTES if is_vector else sizes.SEPARATE_BYTES
    is_game = isinstance(env, str) and is_atari(env)
    sizes.require_room_for_envs(count, sizes.ATARI_BYTES if is_game else each)
    sizes.require_room_for_workers(workers)


def env_factory(
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    *,
    as_is: bool = False,
) -> Callable[[], gym.Env]:
    """A function that builds one wrapped environment, here or in a worker.

    `env`, `env_kwargs`, `wrappers` and `as_is` are as for `make_env`.
    """
    env, kwargs = given_value("env", env), dict(env_kwargs or {})
    env = (isinstance(env, str) and find_class(env)) or env
    if (module := world_module(env)) is not None:
        env, kwargs = world_factory(module, kwargs, as_is=as_is), {}
    elif isinstance(env, str):
        spec = find_spec(env)
        make = (game_as_is if as_is else separate_game) if is_atari_spec(spec) else gym.make
        # The spec, not the id, goes to workers: they have not seen the user's `register` call.
        env, kwargs = functools.partial(make, spec), _for_spec(spec, kwargs, as_is)
    elif callable(env):
        kwargs = kwargs if as_is else plain_keywords(env, kwargs)
    else:
        raise ConfigError(
            f"make_env takes an id, a factory or a VectorEnv, not a {type(env).__name__}; "
            "give a function that builds one, such as `lambda: MyEnv()`, or for a batched "
            "simulator add vector='tensor'"
        )
    return functools.partial(_build, env, kwargs, _parsed(wrappers, vector=False, as_is=as_is))


def _parsed(wrappers: Sequence[Wrapper], vector: bool, as_is: bool) -> list[Callable[[Any], Any]]:
    wrappers = [wrappers] if isinstance(wrappers, str) else wrappers
    if odd := [w for w in wrappers if not isinstance(w, str) and not callable(w)]:
        raise ConfigError(f"a wrapper is text, or a function of the environment, not {odd[0]!r}")
    return [
        parse_wrapper(w, vector=vector, as_is=as_is) if isinstance(w, str) else w for w in wrappers
    ]


def _build(factory: Any, kwargs: dict[str, Any], wrappers: list[Callable[[Any], Any]]) -> Any:
    env = functools.reduce(lambda env, wrap: wrap(env), wrappers, factory(**kwargs))
    is_maniskills = isinstance(env, gym.Env) and is_from(env.unwrapped, "mani_skill")
    return AlwaysBootstrap(env) if is_maniskills else env


def _for_spec(spec: EnvSpec, kwargs: Mapping[str, Any], as_is: bool) -> dict[str, Any]:
    if not as_is:
        require_seeded_task(spec, dict(kwargs))
    if as_is or not any(isinstance(value, str) for value in kwargs.values()):
        return dict(kwargs)
    entry = spec.entry_point
    try:
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    except FAILURES as error:
        raise failure(f"{spec.id} could not be built", error) from error
    return plain_keywords(creator, kwargs, spec.kwargs)


def _vector_env(
    env: Any,
    count: int | None,
    vector: str,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Wrapper],
    as_is: bool,
) -> VectorEnv:
    wraps = _parsed(wrappers, vector=True, as_is=as_is)
    if isinstance(env, VectorEnv):
        if kwargs or count not in (None, env.num_envs):
            raise ConfigError("a VectorEnv is already built; leave out num_envs and env_kwargs")
    elif not isinstance(env, str) or find_class(env):
        raise ConfigError(f"vector={vector!r} needs an environment's id, not a factory")
    try:
        if isinstance(env, VectorEnv):
            return _build(lambda: env, {}, wraps)
        factory = _vector_factory(env, vector, kwargs, as_is)
        sizes.require_room_for_vector(factory, count or 1)
        return _build(functools.partial(factory, count or 1), {}, wraps)
    except RlweaveError:
        raise
    except FAILURES as error:
        raise failure(f"{env} could not be built", error) from error


def _vector_factory(
    name: str, vector: str, kwargs: Mapping[str, Any], as_is: bool
) -> Callable[[int], VectorEnv]:
    if vector == "envpool" and (as_is or not is_atari(name)):
        return functools.partial(make_pool, name, **kwargs)
    spec = find_spec(name)
    kwargs = _for_spec(spec, kwargs, as_is)
    if is_atari_spec(spec) and not as_is:
        return functools.partial(vector_game, spec, vector, **kwargs)
    if spec.vector_entry_point is None:
        raise ConfigError(f"{name} has no native vector version; use vector='separate'")
    return functools.partial(gym.make_vec, spec, vectorization_mode="vector_entry_point", **kwargs)
