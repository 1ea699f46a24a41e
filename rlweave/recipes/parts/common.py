"""The parts of a pipeline that recipes share. Each follows a config."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlweave.cluster.group import learner_count
from rlweave.data import PrioritizedReplayBuffer, ReplayBuffer
from rlweave.envs import EnvManager
from rlweave.framework import ConfigError, Middleware, every, linear, repeat
from rlweave.framework.declare import middleware
from rlweave.framework.given import given_value
from rlweave.middleware import (
    checkpointer,
    collector,
    data_fetcher,
    data_pusher,
    evaluator,
    initializer,
    logger,
    remote_collector,
    remote_evaluator,
    self_player,
    trainer,
    wandb_sink,
)
from rlweave.recipes.config.run import OffPolicyConfig, RecipeConfig, RunConfig


def collecting(config: RunConfig, policy: Any, env: EnvManager, **amount: Any) -> Middleware:
    """The collector, here or on Ray workers. Either gives an iteration the same amount.

    It follows the config's curriculum and `info_keys`. With `init_from` it takes no random steps.
    """
    amount = {"log_info": config.info_keys, **amount}
    if not config.starts_at_random:
        amount["random_steps"] = 0
    if config.self_play:
        pool: Any = {"pool_size": config.self_play_pool, "share": config.self_play_share}
        before = amount.get("before_step", ())
        rivals = self_player(policy, env, **pool, seed=config.seed)
        amount["before_step"] = [*([before] if callable(before) else before), rivals]
    if not config.workers:
        return config.under_curriculum(env, collector(policy, env, **amount))
    with env:  # the workers build their own
        remote = remote_collector(policy, config.make_env, **amount, **config.worker_keywords())
        return config.under_curriculum(env, remote)


def replay_buffer(config: OffPolicyConfig) -> ReplayBuffer:
    """A new buffer, prioritised if that is asked for."""
    shared = {"n_step": config.n_step, "seed": config.seed}
    if config.prioritized:
        return PrioritizedReplayBuffer(config.buffer_size, alpha=config.priority_alpha, **shared)
    return ReplayBuffer(config.buffer_size, **shared)


def replay_fetcher(config: OffPolicyConfig, buffer: Any, policy: Any = None) -> Middleware:
    """Sample from `buffer`, once it holds the random steps and a batch.

    For a `policy` with a memory, it samples sequences.
    """
    beta = None
    if config.prioritized:
        beta = linear(config.priority_beta, 1.0, **config.span(config.priority_beta_env_steps))
    warm_up = config.random_steps // learner_count()  # each learner takes its share of them
    least = max(config.batch_size, min(warm_up, config.buffer_size))
    return data_fetcher(buffer, **config.sampling(policy), min_size=least, beta=beta)


def replay_updates(config: OffPolicyConfig, policy: Any) -> list[Middleware]:
    """Push what was collected into a new buffer, then run a round of updates from it."""
    buffer = replay_buffer(config)
    updates = repeat(replay_fetcher(config, buffer, policy), trainer(policy), times=config.updates)
    return [data_pusher(buffer), updates]


def reporting(
    config: RecipeConfig,
    policy: Any,
    run_dir: Path,
    *,
    chooses_best: bool = True,
    save_when: Callable[[Any], bool] | None = None,
) -> list[Middleware]:
    """The evaluator, the logger and the checkpointer, and the loading of `init_from`.

    `chooses_best` is the evaluator's, and `save_when` is the checkpointer's `when`.
    """
    goals: dict[str, Any] = {"stop_value": config.stop_value, "stop_success": config.stop_success}
    if not config.period("eval"):
        for name in (name for name, goal in goals.items() if goal is not None):
            raise ConfigError(f"{name} needs evaluations; set eval_{config.unit} too")
        return saving(config, run_dir, save_when=save_when, policies=[policy])
    goals["chooses_best"] = chooses_best
    if config.remote_eval:
        if config.opponent:
            raise ConfigError("remote_eval is for one agent, who has no opponent; leave one out")
        goals |= config.eval_env_keywords() | config.period("eval") | config.ray_keywords()
        evaluate = remote_evaluator(policy, config.make_env, episodes=config.eval_episodes, **goals)
    else:
        goals["opponent"] = config.rival()
        evaluate = evaluator(policy, config.spare_env(), episodes=config.eval_episodes, **goals)
        evaluate = every(evaluate, **config.period("eval"))
    return [evaluate, *saving(config, run_dir, save_when=save_when, policies=[policy])]


def saving(
    config: RecipeConfig,
    run_dir: Path,
    *,
    save_when: Callable[[Any], bool] | None = None,
    policies: Sequence[Any] = (),
) -> list[Middleware]:
    """The logger and the checkpointer, and the loading of `init_from`.

    That goes into `policies`; by default into the one that is evaluated, or else trained.

    `save_when` is the checkpointer's `when`.
    """
    sinks, source = [], given_value("init_from", config.init_from)
    if config.wandb_project:
        sinks.append(wandb_sink(run_dir, project=config.wandb_project, config=config.to_dict()))
    return [
        *_settings_check(config),
        *([] if source is None else [initializer(source, *policies)]),
        logger(run_dir, **config.period("log"), sinks=sinks),
        checkpointer(
            run_dir,
            **config.period("checkpoint"),
            when=save_when,
            keep=config.keep_checkpoints,
            snapshots=config.snapshots,
            settings=config.fixed_settings(),
        ),
    ]


def _settings_check(config: RecipeConfig) -> list[Middleware]:
    """A recipe with a collector of its own making must not ignore these settings in silence."""
    if not isinstance(config, RunConfig) or not (
        config.curriculum or config.info_keys or config.self_play
    ):
        return []

    @contextmanager
    def during(ctx: Any) -> Iterator[None]:
        ctx.defer(config.require_followed)
        yield

    return [middleware(name="settings_check", during=during)(lambda ctx: None)]
