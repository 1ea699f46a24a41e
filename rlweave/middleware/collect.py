"""Acting in environments and keeping what happened."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlweave.data.rollout import EpisodeStorage, RolloutStorage
from rlweave.envs import EnvManager, Step
from rlweave.envs.fit import require_fitting_spaces
from rlweave.envs.spaces import BoxToNormalize
from rlweave.framework import (
    ConfigError,
    Middleware,
    OnlineRLContext,
    RlweaveWarning,
    Task,
    combinator,
    middleware,
    require_room,
)
from rlweave.framework.batch import as_batch
from rlweave.framework.declare import declaration_of
from rlweave.framework.dispatch import Chain
from rlweave.framework.edits import Stretch, may_edit
from rlweave.framework.options import Natural, check
from rlweave.framework.schedules import one_unit
from rlweave.middleware.fused import fused_collector
from rlweave.middleware.rollout_log import InfoLog, rollout_logger, step_logger
from rlweave.policies import Policy
from rlweave.policies.nn import Normalizer

TRANSITION_FIELDS = (
    *("obs.*", "action.*", "reward", "next_obs.*", "terminated", "truncated", "valid"),
    *("episode_id", "episode_step", "train_iter"),
    *("inference_output.*", "action_mask", "next_action_mask", "info.*"),  # where there are any
    "seen_reward",  # the reward as a memory was shown it
)


def require_manager(env: Any) -> None:
    if not isinstance(env, EnvManager):
        raise ConfigError(
            f"env must come from rlweave.envs.make_env, not be a {type(env).__name__}; "
            "the arguments are (policy, env)"
        )


def require_same_spaces(policy: Any, env: EnvManager) -> None:
    """For policies that know their spaces. An observation's bounds make no difference to one."""
    require_manager(env)
    fix = "build the policy from this environment's spaces"
    require_fitting_spaces("the policy", policy, env, fix)
    if isinstance(env.observation_space, BoxToNormalize) and not normalizers_of(policy):
        raise ConfigError(
            "NormalizeObservation's job goes to the policy, so that its statistics are saved, but "
            f"this {type(policy).__name__} has no normaliser; build a Policy from this "
            "environment's spaces, or keep the wrapper where it is with make_env(…, as_is=True)"
        )


def normalizers_of(policy: Any) -> list[Normalizer]:
    return policy.prepare.all_normalizers() if isinstance(policy, Policy) else []


def forget_collection(ctx: OnlineRLContext) -> None:
    """Clear old data, so that it is not pushed twice."""
    for name in ("trajectories", "episodes"):
        object.__setattr__(ctx, name, None)  # it gives nothing, so it is no declared write


def follower(policy: Any, env: EnvManager) -> Callable[[Step], None] | None:
    """What keeps a policy's memory true to each step that the environments take, if it has one."""
    remember = policy.remember if getattr(policy, "reads_last_step", False) else None
    reset, hold = getattr(policy, "reset", None), None
    if getattr(env, "takes_turns", False) and getattr(policy, "state_size", 0):  # noqa: SIM102
        if not (hold := getattr(policy, "hold", None)):
            raise ConfigError(
                f"a {type(policy).__name__} would remember the turns of other players as its own; "
                "give it hold(rows), which undoes the last `collect` for the flagged rows"
            )

    def follow(step: Step) -> None:
        if hold:
            hold(step.idle)
        if remember:
            fields = step.transition
            valid = None if step.count == env.num_envs else fields["valid"]
            remember(fields["action"], fields["reward"], valid)
        if reset and (restarted := env.restarted(step)) is not None:
            reset(restarted)

    return follow if reset or remember else None


def choose(policy: Any, env: EnvManager, keywords: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The current observations, and the policy's action and output for them."""
    obs, mask, collect = env.obs, env.action_mask, policy.collect
    if not getattr(collect, "takes_arrays", False):
        obs, mask = as_batch(obs), None if mask is None else as_batch(mask)
    if mask is not None:
        keywords = {**keywords, "action_mask": mask}
    action, output = collect(obs, **keywords)
    return obs, action, output


def inferencer(policy: Any, env: EnvManager, *, random_steps: int = 0) -> Middleware:
    """Ask the policy for an action in each environment.

    Until `env_step` reaches `random_steps`, uniformly random legal actions replace its choice.
    The policy still runs, so that its state and its output's fields stay the same throughout.
    """
    require_same_spaces(policy, env)
    random_steps = check("random_steps", random_steps, Natural)
    if random_steps and "advantage" in getattr(policy, "reads", ()):
        message = (
            f"{type(policy).__name__} learns from its own actions, and would be credited with "
            "what the random ones earn; if it trains on them, leave out random_steps"
        )
        warnings.warn(message, RlweaveWarning, stacklevel=2)
    env.place(policy)
    reset = getattr(policy, "reset", None)
    bind_env = getattr(policy, "bind_env", None) if getattr(policy, "state_size", 0) else None

    @middleware(
        reads="collect_kwargs",
        writes=("obs.*", "action.*", "inference_output.*"),
        uses={"policy": policy, "env": env},
        may_edit=may_edit(policy.collect, reset),
    )
    def inferencer(ctx: OnlineRLContext) -> None:
        if reset and not env.steps_taken:  # the manager has just begun new episodes
            reset(np.ones(env.num_envs, bool))
        if bind_env:
            bind_env(env, is_new=not env.steps_taken)
        ctx.obs, action, ctx.inference_output = choose(policy, env, ctx.collect_kwargs)
        ctx.action = env.random_action() if ctx.env_step < random_steps else action

    return inferencer


def rolloutor(
    policy: Any,
    env: EnvManager,
    transitions: Any,
    *,
    info_keys: Sequence[str] = (),
    log_info: Sequence[str] | InfoLog = (),
) -> Middleware:
    """Run `ctx.action`, and append the step to `transitions`, such as a `RolloutStorage`.

    `info_keys` and `log_info` are as for `collector`.
    """
    require_manager(env)
    info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
    log = log_info if isinstance(log_info, InfoLog) else InfoLog(log_info) if log_info else None
    follow, observe = follower(policy, env), getattr(policy, "observe", None)
    train_iters, log_step = functools.lru_cache(1)(env.filled), step_logger(env, log)
    sources, members = {*env.sources}, getattr(policy, "policies", {})
    is_shown_rewards = getattr(policy, "reads_last_step", False)
    called = [getattr(policy, name, None) for name in ("reset", "remember", "hold")]
    gammas = {name: getattr(members.get(name, policy), "gamma", 1.0) for name in env.groups}
    env.place(transitions)

    def require_unshared(task: Task[Any]) -> None:
        for name, other in task.objects.items():
            if isinstance(other, EnvManager) and other is not env and {*other.sources} & sources:
                raise ConfigError(
                    f"{name} and the collector's env step the same environment, and would spoil "
                    "each other's episodes; give make_env a function that builds a new one"
                )

    @contextmanager
    def during(ctx: OnlineRLContext) -> Iterator[None]:
        ctx._env = env  # for what runs before the first step, as after a resume
        ctx.defer(require_unshared)
        yield

    @middleware(
        reads=("obs", "action", "inference_output"),
        writes=("env_step", "env_episode", "metrics"),
        consumes=("obs", "action"),
        uses={"policy": policy, "env": env, "transitions": transitions, "info_log": log},
        on_finish=log.report if log else None,
        during=during,
        may_edit=may_edit(*called, observe, transitions.append),
    )
    def rolloutor(ctx: OnlineRLContext) -> None:
        ctx._env = env
        obs, action, output = ctx.plain("obs"), ctx.plain("action"), ctx.plain("inference_output")
        if action is None:
            return
        env.last_step = step = env.step(
            action, info_keys=info_keys, raw_keys=log.wanted if log else ()
        )
        transition = step.transition
        transition["obs"], transition["train_iter"] = obs, train_iters(ctx.train_iter)
        if output is not None and len(output):
            transition["inference_output"] = output
        if is_shown_rewards:
            transition["seen_reward"] = transition["reward"]
        log_step(ctx, step)
        transitions.append(stored := env.completed(transition, gammas))
        ctx.env_step += step.count
        if observe:
            observe(stored["obs"], None if step.count == env.num_envs else transition["valid"])
        if follow:
            follow(step)

    return rolloutor


def collector(
    policy: Any,
    env: EnvManager,
    *,
    steps: int | None = None,
    episodes: int | None = None,
    random_steps: int = 0,
    before_step: Middleware | Iterable[Middleware] = (),
    after_step: Middleware | Iterable[Middleware] = (),
    info_keys: Sequence[str] = (),
    log_info: Sequence[str] | InfoLog = (),
    transitions: RolloutStorage | None = None,
) -> Middleware:
    """Repeat the inferencer and the rolloutor, for `trajectories` or for whole `episodes`.

    Args:
        steps: Steps in each environment.
        episodes: Whole episodes in all. Unfinished and surplus ones wait for the next call.
        random_steps: The `env_step` up to which actions are random.
        before_step: Middleware that run before each step. They may replace `ctx.action`.
        after_step: Middleware that run after it.
        info_keys: Entries of `info` to keep, under `info`. "a.b" is a nested one.
        log_info: Entries to log: `info/KEY` over all steps, `final_info/KEY` over last steps.
        transitions: Storage of your own, for `after_step` to read with `transitions.last()`.
    """
    unit, count = one_unit("collector", steps=steps, episodes=episodes)
    require_manager(env)
    if episodes and len(env.groups) > 1:
        raise ConfigError("several groups of agents are collected by steps=, not by episodes=")
    if episodes:
        require_room(count * 4096, "a collection", {"episodes (collect_episodes)": count})
    else:
        sizes = {"steps (collect_steps)": count, "num_envs": env.num_envs}
        require_room(count * env.num_envs * 64, "a rollout", sizes)
    storage = RolloutStorage(steps or 128) if transitions is None else transitions
    act = inferencer(policy, env, random_steps=random_steps)
    roll = rolloutor(policy, env, storage, info_keys=info_keys, log_info=log_info)
    one_step = (
        act,
        *([before_step] if callable(before_step) else before_step),
        roll,
        *([after_step] if callable(after_step) else after_step),
    )
    whole, log_rollout = EpisodeStorage() if episodes else None, rollout_logger(policy, env)
    keeps_more = transitions is not None or info_keys or log_info
    fused: Any = None if keeps_more else fused_collector(policy, env)
    bare = [*map(declaration_of, (act, roll))]

    def may_fuse(ctx: OnlineRLContext, run: Chain) -> bool:
        is_pure = fused and ctx.env_step >= random_steps and env.is_pure
        return is_pure and [*map(declaration_of, run.steps)] == bare

    def stepped(ctx: OnlineRLContext, run: Chain) -> Any:
        for _ in range(count):
            run(ctx)
        steps = env.packed(storage.arrays())
        if transitions is None:
            storage.clear()  # its memory is untouched, and checkpoints need not hold it
        return steps

    @combinator(
        *one_step,
        reads="env_parameters",
        writes=[f"{'episodes' if episodes else 'trajectories'}.{x}" for x in TRANSITION_FIELDS],
        uses={"episodes": whole},
        detail=f"{unit}={count}",
    )
    def collector(ctx: OnlineRLContext, run: Chain) -> None:
        storage.clear()
        forget_collection(ctx)
        if ctx.env_parameters:
            env.set_parameters(**ctx.env_parameters)
        with Stretch(run.unedited) as stretch:
            if whole is None:
                is_fused = stretch.is_open and may_fuse(ctx, run)
                ctx.trajectories = steps = fused(ctx, count) if is_fused else stepped(ctx, run)
                log_rollout(ctx.metrics, steps)
                ctx.metrics.settle()
                return
            while len(whole) < count:
                enough = ctx.env_episode + count - len(whole)
                while ctx.env_episode < enough:
                    run(ctx)
                    ctx.metrics.settle()
                whole.add(steps := storage.arrays())
                log_rollout(ctx.metrics, steps)
                storage.clear()
        ctx.episodes = whole.take(count)

    return collector
