"""What runs on a Ray worker: its own environments, its own policy, and the stock middleware."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from rlweave.envs import EnvManager
from rlweave.framework import ConfigError, Metrics, Middleware, OnlineRLContext, Task
from rlweave.framework.batch import as_arrays
from rlweave.middleware.collect import normalizers_of, require_manager
from rlweave.policies import Policy
from rlweave.policies.core.loading import class_path
from rlweave.policies.nn.moments import Moments
from rlweave.policies.stock import build_policy, can_build

EnvFactory = Callable[..., EnvManager]  # (num_envs, seed=…)
PolicyFactory = Callable[..., Any]  # (observation_space, action_space, seed=…)
_ONE_AGENT = (
    "Ray workers take environments with one agent; leave out workers and remote_eval, and step "
    "several agents' worlds in parallel with env_workers"
)


def factories(
    policy: Any, make_env: EnvFactory, make_policy: PolicyFactory | None
) -> Callable[[int, int], tuple[Any, EnvManager]]:
    """A function of `num_envs` and `seed` that gives a worker its policy and environments."""
    if not callable(make_env):
        raise ConfigError(
            f"workers build their own environments, so give a factory in place of the "
            f'{type(make_env).__name__}: functools.partial(make_env, "CartPole-v1")'
        )
    if getattr(policy, "groups", None):
        raise ConfigError(_ONE_AGENT)
    if make_policy is None:
        blueprint = policy.blueprint() if isinstance(policy, Policy) else {"policy": None}
        if not can_build(blueprint):
            raise ConfigError(
                "workers cannot rebuild a policy that was given networks, hooks or arguments; pass "
                "make_policy=lambda observation_space, action_space, seed: …"
            )
        # The classes travel with it, as any factory's do.
        kinds = {class_path(type(x)): type(x) for x in policy.modules() if isinstance(x, Policy)}
        make_policy = functools.partial(_from_blueprint, blueprint, kinds)
    return functools.partial(_build, make_env, make_policy)


def _from_blueprint(
    blueprint: dict[str, Any], kinds: dict[str, Any], *spaces: Any, seed: int
) -> Any:
    def reseeded(part: dict[str, Any]) -> dict[str, Any]:
        inner = {"inner": reseeded(part["inner"])} if "inner" in part else {}
        return {**part, "seed": seed, **inner}

    return build_policy(reseeded(blueprint), kinds.__getitem__)


def _build(
    make_env: EnvFactory, make_policy: PolicyFactory, num_envs: int, seed: int
) -> tuple[Any, EnvManager]:
    require_manager(env := make_env(num_envs, seed=seed))
    if env.groups:
        env.close()
        raise ConfigError(_ONE_AGENT)
    if (env.num_envs, env.seed) != (num_envs, seed):  # or all workers would play the same episodes
        env.close()
        raise ConfigError("the environments' factory must pass num_envs and seed on to make_env")
    return make_policy(env.observation_space, env.action_space, seed=seed), env


def weights_to_send(policy: Any) -> dict[str, Any]:
    """As arrays, which the object store holds without pickling them."""
    if isinstance(policy, Policy):
        return as_arrays(policy.weights())
    return getattr(policy, "state_dict", dict)()


def load_sent_weights(policy: Any, weights: dict[str, Any]) -> None:
    if isinstance(policy, Policy):
        # Copied, because the store's memory is read-only.
        policy.load_weights({key: torch.from_numpy(x.copy()) for key, x in weights.items()})
    elif weights:
        policy.load_state_dict(copy.deepcopy(weights))


class Replica:
    """One middleware on a context of its own, with a policy that follows the learner's."""

    def __init__(
        self,
        build: Callable[[int, int], tuple[Any, EnvManager]],
        make_step: Callable[[Any, EnvManager], Middleware],
        num_envs: int,
        seed: int,
        context: type[OnlineRLContext] = OnlineRLContext,
    ) -> None:
        self._policy, self._env = build(num_envs, seed)
        self._task = Task(context()).use(make_step(self._policy, self._env))

    def obs(self) -> Any:
        return self._env.obs

    def run(self, weights: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
        """Run one iteration with these weights and context fields, and report what it did."""
        load_sent_weights(self._policy, weights)
        normalizers = normalizers_of(self._policy)
        for normalizer in normalizers:
            normalizer.is_frozen = True  # or the learner would see other inputs than we acted on
            normalizer.moments = Moments(normalizer.mean.shape)
        ctx = self._task.ctx
        ctx.reset()
        ctx.metrics = Metrics()
        for name, value in fields.items():
            setattr(ctx, name, value)
        before = ctx.env_step, ctx.env_episode
        # A new Task, because one that has run would reset the fields that were just set.
        Task(ctx).use(*self._task.steps).run(max_iterations=ctx.iteration + 1)
        return {
            "trajectories": ctx.arrays("trajectories"),
            "episodes": ctx.episodes and [as_arrays(episode) for episode in ctx.episodes],
            "eval_output": None if ctx.eval_output is None else as_arrays(ctx.eval_output),
            "eval_value": ctx.eval_value,
            "env_steps": ctx.env_step - before[0],
            "env_episodes": ctx.env_episode - before[1],
            "metrics": ctx.metrics.state_dict(),
            "moments": [normalizer.moments.state_dict() for normalizer in normalizers],
            "is_stopping": ctx.is_stopping,
        }

    def state_dict(self) -> dict[str, Any]:
        """All but what the learner sends anyway."""
        state = self._task.state_dict(copy=False)
        if isinstance(self._policy, Policy):
            own = state["objects"]["policy"]
            state["objects"]["policy"] = {k: x for k, x in own.items() if "progress." in k}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)  # out of the store's read-only memory
        if isinstance(self._policy, Policy):
            state["objects"]["policy"] = self._policy.state_dict() | state["objects"]["policy"]
        self._task.load_state_dict(state)

    def close(self) -> None:
        self._task.close()


def merge_report(ctx: Any, report: dict[str, Any]) -> None:
    """Count what a replica did as the learner's own."""
    if report["env_steps"]:
        ctx.env_step += report["env_steps"]
        ctx.env_episode += report["env_episodes"]
    measured = Metrics()
    measured.load_state_dict(report["metrics"])
    ctx.metrics.merge(measured)
    if report["is_stopping"]:
        ctx.stop()
